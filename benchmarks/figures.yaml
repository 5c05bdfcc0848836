# What figures.py measures. `run` starts bertlab or a script of this folder, in the work folder.
sst2:
  table: scores
  run: [bertlab eval task=sst2 checkpoint=distilbert/distilbert-base-uncased-finetuned-sst-2-english logger=csv out=sst2 overwrite=true]
  rows:
    SST-2, the published DistilBERT (91.06% in transformers): accuracy {dev[accuracy]:.2%}
xquad:
  table: scores
  run: ["bertlab eval task=squad checkpoint=distilbert/distilbert-base-cased-distilled-squad data.dev={DATA}/squad/xquad/xquad.en.json logger=csv out=xquad overwrite=true"]
  rows:
    XQuAD in English, the published DistilBERT (70.00% and 81.48% in transformers): exact match {dev[exact_match]:.2%}, F1 {dev[f1]:.2%}
banking77:
  table: scores
  run: [bertlab train task=banking77 model=minilm logger=csv out=banking77 resume=auto]
  rows:
    Banking77, a held-out tenth: accuracy {dev[accuracy]:.1%}, macro F1 {dev[macro_f1]:.1%}
goemotions:
  table: scores
  run: [bertlab train task=goemotions model=minilm lr=2e-4 logger=csv out=goemotions resume=auto]
  rows:
    GoEmotions, `lr=2e-4` (the paper's BERT base has a macro F1 of 46% on test): macro F1 {dev[macro_f1]:.1%}, micro F1 {dev[micro_f1]:.1%}
wnut17:
  table: scores
  run: [bertlab train task=wnut17 model=minilm select=last logger=csv out=wnut17 resume=auto]
  rows:
    WNUT-17, `select=last`: entity F1 {dev[f1]:.1%}
wnut17_trainer:
  table: scores
  run: ["tagging.py score {DATA}/ner/wnut17/wnut17train.conll {DATA}/ner/wnut17/emerging.dev.conll"]
  find: ['F1 is (?P<f1>\d+\.\d+)']
  rows:
    WNUT-17, the Trainer with the same settings: entity F1 {f1}%

wikiqa_k3:
  table: students
  run: [bertlab train task=wikiqa distill.teacher=cross-encoder/ms-marco-MiniLM-L6-v2 distill.gamma=0 epochs=1 distill.sep_layers=3 distill.join=match logger=csv out=wikiqa_k3 resume=auto]
  rows:
    WikiQA, k=3: &ranking MAP {dev[map]:.1%} against the teacher's {distillation[teacher][metrics][map]:.1%}, nDCG@10 {dev[ndcg_at_10]:.1%} against {distillation[teacher][metrics][ndcg_at_10]:.1%}
wikiqa_k4:
  table: students
  run: [bertlab train task=wikiqa distill.teacher=cross-encoder/ms-marco-MiniLM-L6-v2 distill.gamma=0 epochs=1 distill.sep_layers=4 distill.join=match logger=csv out=wikiqa_k4 resume=auto]
  rows:
    WikiQA, k=4: *ranking
wikiqa_k5:
  table: students
  run: [bertlab train task=wikiqa distill.teacher=cross-encoder/ms-marco-MiniLM-L6-v2 distill.gamma=0 epochs=1 distill.sep_layers=5 distill.join=match logger=csv out=wikiqa_k5 resume=auto]
  rows:
    WikiQA, k=5: *ranking
wikiqa_frozen:
  table: students
  run: [bertlab train task=wikiqa distill.teacher=cross-encoder/ms-marco-MiniLM-L6-v2 distill.gamma=0 select=last seed=42 logger=csv out=wikiqa_frozen resume=auto]
  rows:
    WikiQA, k=4, frozen: *ranking
wikiqa_frozen_43:
  table: students
  run: [bertlab train task=wikiqa distill.teacher=cross-encoder/ms-marco-MiniLM-L6-v2 distill.gamma=0 select=last seed=43 logger=csv out=wikiqa_frozen_43 resume=auto]
  rows:
    The same with another seed: *ranking
first_stage:
  table: scores
  run:
    - "bertlab export checkpoint=sentence-transformers/all-MiniLM-L6-v2 int8=true data.train={DATA}/ranking/scifact/corpus.jsonl data.text=text data.limit=64 out=retriever"
    - "first_stage.py {DATA}/ranking/scifact retriever"
  find:
    - '^BM25: (?P<bm25>.*)'
    - '^vectors: (?P<vectors>.*)'
    - '^fused: (?P<fused>.*)'
    - '^Lead over BM25 on (?P<queries>\d+) queries: (?P<lead>.*)'
    - '^clustered: (?P<clustered>.*)'
    - '^unclustered: (?P<unclustered>.*)'
  rows:
    SciFact's first stage on 609 train queries that chose no setting, BM25: "{bm25}"
    The same, vectors of `all-MiniLM-L6-v2` in int8: "{vectors}"
    The same, fused: "{fused}; {lead} points of nDCG over BM25 (95% interval)"
    Vector search on one core, among a million made-up vectors (those of SciFact plus Gaussian noise with their covariance): "{clustered}"
    The same among that noise alone, which has no clusters: "{unclustered}"
scifact_k3:
  table: students
  run: [bertlab train task=scifact distill.teacher=cross-encoder/ms-marco-MiniLM-L6-v2 distill.gamma=0 epochs=1 distill.sep_layers=3 distill.join=match task.negatives=3 logger=csv out=scifact_k3 resume=auto]
  rows:
    SciFact, k=3, with 100 candidates a query and `task.negatives=3`: *ranking
scifact_k4:
  table: students
  run: [bertlab train task=scifact distill.teacher=cross-encoder/ms-marco-MiniLM-L6-v2 distill.gamma=0 epochs=1 distill.sep_layers=4 distill.join=match logger=csv out=scifact_k4 resume=auto]
  rows:
    SciFact, k=4, with 100 candidates a query: *ranking
    SciFact, the order of BM25: MAP {dev[first_stage_map]:.1%}, nDCG@10 {dev[first_stage_ndcg_at_10]:.1%}
scifact_frozen:
  table: students
  run: [bertlab train task=scifact distill.teacher=cross-encoder/ms-marco-MiniLM-L6-v2 distill.gamma=0 data.made_up=1000 select=last seed=42 logger=csv out=scifact_frozen resume=auto]
  rows:
    SciFact, k=4, frozen, with 1,000 made-up queries beside its 728: *ranking
scifact_frozen_43:
  table: students
  run: [bertlab train task=scifact distill.teacher=cross-encoder/ms-marco-MiniLM-L6-v2 distill.gamma=0 data.made_up=1000 select=last seed=43 logger=csv out=scifact_frozen_43 resume=auto]
  rows:
    The same with another seed: *ranking
scifact_cache:
  needs: [wikiqa_k3]
  table: students
  run:  # The first command only lists the held-out queries with their candidates.
    - bertlab train task=scifact model=bert_tiny max_steps=1 logger=csv out=candidates resume=auto
    - "ranking_cache.py {DATA}/ranking/scifact/corpus.jsonl wikiqa_k3 --queries candidates"
  find: ['^fp32: (?P<plain>.*)', '^compressed: (?P<small>.*)', '^(?P<ratio>.*) smaller']
  rows:
    SciFact, with WikiQA's k=3 student, from a cache of all 5,183 abstracts: "{plain}"
    The same, compressed: "{small}, which is {ratio} smaller"
wikiqa_caches:
  needs: [wikiqa_k3, wikiqa_k4, wikiqa_k5]
  table: students
  run: ["reranking.py {DATA}/ranking/wikiqa/WikiQA-dev.tsv wikiqa_k3 wikiqa_k4 wikiqa_k5 --plot {DOCS}/images/reranking.png"]
  find:
    - '^k=4, fp32: .* (?P<plain_mb>[\d.]+) MB'
    - '^k=4, compressed: .* (?P<small_mb>[\d.]+) MB'
    - '^k=4, fp32 +(?P<plain>[\d.]+)'
    - '^k=4, compressed +(?P<small>[\d.]+)'
    - '^bi-encoder +(?P<bi>[\d.]+)'
  rows:
    WikiQA, k=4, from a compressed cache: MAP {small}% against {plain}%, in {small_mb} MB against {plain_mb}, with the texts and the parameters
    WikiQA, the bi-encoder `all-MiniLM-L6-v2`: MAP {bi}%

mrpc_speed:
  table: speed
  run: ["against_trainer.py mrpc {DATA}/glue/MRPC/train.tsv --peers grouped dynamic --warmup-steps 4 --steps 12"]
  find: &both_trainers
    - &own '^bertlab +(?P<rate>[\d.]+) +(?P<mb>[\d,]+)'
    - &dynamic '^Trainer, dynamic padding +[\d.]+ +(?P<dynamic_mb>[\d,]+) +(?P<dynamic>.*\))'
    - '^Trainer, grouped by length +[\d.]+ +(?P<grouped_mb>[\d,]+) +(?P<grouped>.*\))'
  rows:
    Training on MRPC: &leads "{dynamic} dynamic padding, {grouped} length grouping; {mb} MB against {dynamic_mb} and {grouped_mb}"
wnut17_speed:
  table: speed
  run: ["against_trainer.py wnut17 {DATA}/ner/wnut17/wnut17train.conll --warmup-steps 4 --steps 12"]
  find: *both_trainers
  rows:
    Training a tagger on WNUT-17: *leads
goemotions_speed:
  table: speed
  run: ["against_trainer.py goemotions {DATA}/goemotions/train.tsv --warmup-steps 4 --steps 12"]
  find: *both_trainers
  rows:
    Multi-label training on GoEmotions: *leads
lora_speed:
  table: speed
  run: ["against_trainer.py mrpc {DATA}/glue/MRPC/train.tsv --lora 8 --peers dynamic --warmup-steps 4 --steps 8 --rounds 2"]
  find: [*own, *dynamic]
  rows:
    LoRA of rank 8 on MRPC: &lead "{dynamic} dynamic padding; {mb} MB against {dynamic_mb}"
modernbert_speed:
  table: speed
  run: ["against_trainer.py goemotions {DATA}/goemotions/train.tsv --model modernbert --peers dynamic --warmup-steps 2 --steps 4 --rounds 2"]
  find: [*own, *dynamic]
  rows:
    Training ModernBERT base on GoEmotions: *lead
mpnet_speed:
  table: speed
  run: ["against_trainer.py mrpc {DATA}/glue/MRPC/train.tsv --model mpnet --peers dynamic --warmup-steps 2 --steps 6 --rounds 2"]
  find: [*own, *dynamic]
  rows:
    Training `mpnet` on MRPC: *lead
deberta_speed:
  table: speed
  run: ["against_trainer.py mrpc {DATA}/glue/MRPC/train.tsv --model deberta_v3_xsmall --peers dynamic --warmup-steps 2 --steps 6"]
  find: [*own, *dynamic]
  rows:
    Training `deberta_v3_xsmall` on MRPC: *lead
tagging_speed:
  table: speed
  run: ["tagging.py speed {DATA}/ner/wnut17/emerging.dev.conll --model dslim/bert-base-NER --rounds 2"]
  find: ['^pipeline.* nan +(?P<lead>.*\))', '(?P<same>\d+ of \d+) texts']
  rows:
    Tagging 1,000 texts with `dslim/bert-base-NER`: "{lead} the pipeline, batched and sorted; {same} texts get the same entities"
embedding_speed:
  table: speed
  run: ["embedding_training.py {DATA}/glue/STS-B --rounds 2"]
  find: &embedding ['^Speed: (?P<lead>.*)', '^Score: (?P<scores>.*)']
  rows:
    Training `all-MiniLM-L6-v2` on STS-B for one epoch, with two seeds: "{lead} sentence-transformers; Spearman on dev {scores}"
scifact_embedding:
  table: speed
  run: ["embedding_training.py {DATA}/ranking/scifact"]
  find: *embedding
  rows:
    The same on SciFact, with one seed. 162 held-out queries search the whole corpus: "{lead} sentence-transformers; nDCG@10 {scores}"
serving:
  table: speed
  run: ["serving.py distilbert/distilbert-base-uncased-finetuned-sst-2-english {DATA}/glue/SST-2/dev.tsv"]
  find: ['(?P<rate>[\d.]+) texts/s, .*?; (?P<latency>p50.*)', '^Median: (?P<share>.*)']
  rows:
    Serving DistilBERT to 16 clients on the same cores: "{share} of offline `predict`. The last round: {rate} texts/s; {latency}"
reranking_speed:
  needs: [wikiqa_k3, wikiqa_k4, wikiqa_k5]  # A student's speed does not depend on what it was trained on.
  table: speed
  run:
    - bertlab eval task=scifact checkpoint=cross-encoder/ms-marco-MiniLM-L6-v2 data.limit=6 logger=csv out=six_queries overwrite=true
    - "reranking.py {DATA}/ranking/scifact/corpus.jsonl wikiqa_k3 wikiqa_k4 wikiqa_k5 --queries six_queries --bi-encoder ''"
  find:
    - 'within (?P<gap>\S+)'
    - '^bertlab, no cache .* (?P<uncached>[\d.]+x)'
    - '^k=3, fp32  .* (?P<k3>[\d.]+x)'
    - '^k=3, compressed  .* (?P<k3_small>[\d.]+x)'
    - '^k=4, fp32  .* (?P<k4>[\d.]+x)'
    - '^k=5, fp32  .* (?P<k5>[\d.]+x)'
  rows:
    Reranking 100 SciFact abstracts without a cache, median of six queries: "{uncached} `CrossEncoder.predict`, with its scores to {gap}"
    The same from a cache: "{k3} at k=3 ({k3_small} if compressed), {k4} at k=4, {k5} at k=5"
frozen_speed:
  needs: [scifact_frozen]
  table: speed
  run:
    - bertlab export checkpoint=scifact_frozen int8=true out=frozen_int8
    - "reranking.py {DATA}/ranking/scifact/corpus.jsonl scifact_frozen frozen_int8 --count 5 --dtypes fp32 int8 compressed --bi-encoder ''"
  find:
    - '^k=4 frozen, fp32  .* (?P<ms>[\d,]+)\.\d +(?P<plain>[\d.]+x)'
    - '^k=4 frozen, compressed  .* (?P<small>[\d.]+x)'
    - '^k=4 frozen as int8 export, fp32  .* (?P<int8_ms>[\d,]+)\.\d +(?P<int8>[\d.]+x)'
    - '^k=4 frozen as int8 export, int8  .* (?P<both>[\d.]+x)'
    - '^k=4 frozen as int8 export, compressed  .* (?P<int8_small>[\d.]+x)'
  rows:
    Reranking 100 SciFact abstracts from a cache with the frozen join, median of five queries: "{plain} `CrossEncoder.predict`, in {ms} ms ({small} if compressed)"
    The same as an int8 export: "{int8}, in {int8_ms} ms ({both} from an int8 cache, {int8_small} if compressed)"
answering_speed:
  table: speed
  run: ["cached_answering.py {DATA}/squad/full/dev-v1.1.json --sep-layers 9 --questions 32 --rounds 2"]
  find: ['(?P<plain>[\d.]+x) undecomposed \((?P<flops>[\d.]+x).*, (?P<padded>[\d.]+x) transformers']
  rows:
    Answering SQuAD questions from a cache, `bert_base` at k=9: "{plain} the undecomposed model ({flops} in FLOPs), {padded} transformers padding to 320 tokens"
asking:
  table: speed
  run:
    - bertlab train task=wikiqa model=bert_tiny distill=labels_only distill.sep_layers=1 distill.join=match data.limit=20 logger=csv out=tiny_student resume=auto
    - "asking.py tiny_student {DOCS}/../data/samples/helpdesk/questions.txt {DATA}/goemotions/train.tsv {DATA}/glue/SST-2/train.tsv"
  find: ['^10,000 passages: (?P<few>.*)', '^100,000 passages: (?P<many>.*)']
  rows:
    "`ask` with `bert_tiny`, from 10,000 sentences": "{few}"
    The same from 100,000: "{many}"
embed_speed:
  table: speed
  run: ["embed.py {DATA}/glue/SST-2/dev.tsv --rounds 3"]
  find: ['ratio: (?P<lead>[\d.]+) (?P<range>.*)', 'difference: (?P<gap>.*)']
  rows:
    Embedding SST-2's 872 dev sentences: "{lead}x sentence-transformers {range}, with its vectors to {gap}"
int8_classify:
  table: int8
  run: ["export.py classify {DATA}"]
  find: &contest
    - '^bertlab: (?P<rate>\S+) inputs/s, (?P<ms>\S+) ms for one, score (?P<score>[\d.]+)'
    - '^ONNX Runtime: .*, (?P<ort_ms>\S+) ms for one, score (?P<ort_score>[\d.]+), .* lead (?P<ort>.*)'
    - '^OpenVINO: .*, (?P<ov_ms>\S+) ms for one, score (?P<ov_score>[\d.]+), .* lead (?P<ov>.*)'
    - '^32 bits: .*, score (?P<exact>[\d.]+), .* lead (?P<usual>.*)'
  rows:
    DistilBERT on SST-2's dev set: "{rate} texts/s: {ort} ONNX Runtime, {ov} OpenVINO, {usual} the pipeline"
    Its accuracy: &scores "{score}, against {exact} in 32 bits. The peers have {ort_score} and {ov_score}"
    One of those texts at a time: &alone "{ms} ms, against {ort_ms} and {ov_ms}"
int8_served:
  needs: [int8_classify]
  table: int8
  run: ["serving.py int8/classify/export {DATA}/glue/SST-2/dev.tsv --rounds 7"]
  find: ['(?P<rate>[\d.]+) texts/s, .*?; (?P<latency>p50.*)', '^Median: (?P<share>.*)']
  rows:
    That model served to 16 clients on the same cores: "{share} of offline `predict`. The last round: {rate} texts/s; {latency}"
int8_rerank:
  table: int8
  run: ["export.py rerank {DATA}"]
  find: *contest
  rows:
    Reranking 100 SciFact abstracts with `ms-marco-MiniLM-L6-v2`: "{rate} pairs/s: {ort} ONNX Runtime, {ov} OpenVINO, {usual} `CrossEncoder`"
int8_embed:
  table: int8
  run: ["export.py embed {DATA}"]
  find: *contest
  rows:
    Embedding STS-B's dev set with `all-MiniLM-L6-v2`: "{rate} texts/s: {ort} ONNX Runtime, {ov} OpenVINO, {usual} sentence-transformers"
    Its Spearman correlation: *scores
    One of those texts at a time: *alone
int8_tag:
  table: int8
  run: ["export.py tag {DATA}"]
  find: *contest
  rows:
    Tagging WNUT-17's dev set with `dslim/bert-base-NER`: "{rate} texts/s: {ort} ONNX Runtime, {ov} OpenVINO, {usual} the pipeline"
    Its F1 on where persons and places begin: *scores
    One of those texts at a time: *alone

# Searches of `bertlab compress`, each timed again by a script of its own.
compress_sst2:
  table: compression
  run:
    - bertlab compress checkpoint=distilbert/distilbert-base-uncased-finetuned-sst-2-english task=sst2 keep=0.98 time_budget=50m logger=csv out=compress_sst2
    - bertlab train task=sst2 model=minilm epochs=1 logger=csv out=plain resume=auto
    - bertlab export checkpoint=plain int8=true out=plain_int8
    - "compressed.py time distilbert/distilbert-base-uncased-finetuned-sst-2-english {DATA}/glue/SST-2/dev.tsv compress_sst2 plain_int8"
    - bertlab eval task=sst2 checkpoint=compress_sst2 logger=csv out=chosen_on_dev overwrite=true
    - bertlab eval task=sst2 checkpoint=plain_int8 logger=csv out=plain_on_dev overwrite=true
  find:
    - &timed '^compress_\w+: [\d,]+ texts/s, (?P<lead>.*)'
    - '^plain_int8: [\d,]+ texts/s, (?P<plain_lead>.*)'
    - '(?s)dev \(872\) +accuracy (?P<own>[\d.]+).{0,400}chosen_on_dev'
    - '(?s)dev \(872\) +accuracy (?P<plain>[\d.]+).{0,400}plain_on_dev'
  rows:
    DistilBERT on SST-2, with `keep=0.98` in 50 minutes: &compressed "`{compression[chosen]}` keeps {compression[kept]:.1%} ({compression[interval][0]:.1%} to {compression[interval][1]:.1%}) on {compression[reported_on]:,} rows, at {lead}"
    Its accuracy on all of dev, where the original has 91.06: "{own}"
    "`minilm` fine-tuned for one epoch without a teacher, in int8": "{plain} on all of dev, at {plain_lead}"
compress_banking77:
  needs: [few_banking77_200]
  table: compression
  run:
    - bertlab compress checkpoint=banking77_200_0 keep=0.99 time_budget=30m logger=csv out=compress_banking77
    - compressed.py time banking77_200_0 banking77_200_0_test.jsonl compress_banking77
  find: [*timed]
  rows:
    The default classifier on Banking77, with `keep=0.99` in 30 minutes: *compressed
compress_ner:
  table: compression
  run:
    - "compressed.py sentences {DATA}/corpus/wikipedia sentences.txt"
    - bertlab compress checkpoint=dslim/bert-base-NER data.train=sentences.txt keep=0.95 time_budget=50m logger=csv out=compress_ner
    - compressed.py time dslim/bert-base-NER sentences.txt compress_ner --most 200
  find: [*timed]
  rows:
    "`dslim/bert-base-NER` on 17,000 sentences of Wikipedia without labels, with `keep=0.95` in 50 minutes": *compressed

# The recipe for few labels.
few_banking77_8:
  table: few
  run: ["few_labels.py scores {DATA} banking77 8 --samples 3"]
  find: &few ['model (?P<own>\S+), tfidf (?P<tfidf>\S+), probe (?P<probe>\S+); leads (?P<leads>.*)']
  rows:
    Banking77, 8 rows a class: &few_row "{own}, against {tfidf} and {probe}. Leads: {leads}"
few_banking77_32:
  table: few
  run: ["few_labels.py scores {DATA} banking77 32 --samples 1"]
  find: *few
  rows:
    Banking77, 32 rows a class: *few_row
few_banking77_128:
  table: few
  run: ["few_labels.py scores {DATA} banking77 128 --samples 3"]
  find: *few
  rows:
    Banking77, 128 rows a class: *few_row
few_banking77_200:
  table: few
  run: ["few_labels.py scores {DATA} banking77 200 --samples 1"]
  find: *few
  rows:
    Banking77, all rows: *few_row
few_sst2_8:
  table: few
  run: ["few_labels.py scores {DATA} sst2 8 --samples 3"]
  find: *few
  rows:
    SST-2, 8 rows a class: *few_row
few_sst2_32:
  table: few
  run: ["few_labels.py scores {DATA} sst2 32 --samples 3"]
  find: *few
  rows:
    SST-2, 32 rows a class: *few_row
few_sst2_128:
  table: few
  run: ["few_labels.py scores {DATA} sst2 128 --samples 3"]
  find: *few
  rows:
    SST-2, 128 rows a class: *few_row
few_goemotions_8:
  table: few
  run: ["few_labels.py scores {DATA} goemotions 8 --samples 3"]
  find: *few
  rows:
    GoEmotions, macro F1, 8 rows a class: *few_row
few_goemotions_32:
  table: few
  run: ["few_labels.py scores {DATA} goemotions 32 --samples 2"]
  find: *few
  rows:
    GoEmotions, macro F1, 32 rows a class: *few_row
few_goemotions_128:
  table: few
  run: ["few_labels.py scores {DATA} goemotions 128 --samples 3"]
  find: *few
  rows:
    GoEmotions, macro F1, 128 rows a class: *few_row
few_topics_8:
  table: few
  run: ["few_labels.py scores {DATA} topics 8 --samples 1"]
  find: *few
  rows:
    Twenty SQuAD topics, 8 rows a class: *few_row
few_stsb_50:
  table: few
  run: ["few_labels.py scores {DATA} stsb 50 --samples 1"]
  find: *few
  rows:
    STS-B, Pearson, 300 pairs: *few_row
few_team:
  table: few
  run: ["few_labels.py team {DATA}"]
  find:
    - '^team real: (?P<real>.*)'
    - '^team other: (?P<other>.*)'
    - '^team reddit: (?P<reddit>.*)'
    - '^team found: (?P<found>.*)'
    - '^team before: (?P<before>.*)'
    - '^team after: (?P<after>.*)'
    - '^team new: (?P<new>.*)'
  rows:
    Ten intents at 30 rows each, percent answered: "real texts {real}; other intents {other}; Reddit comments {reddit}"
    Of 30 flipped labels, those in the top 30 of `audit`: "{found}"
    Accuracy after adding three intents from their rows alone: "the old {after}, from {before}; the new {new}"
