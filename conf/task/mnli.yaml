# @package _global_
# GLUE: does the premise entail or contradict the hypothesis? `dev` and `test` are the matched splits.
defaults:
  - family/classification

task:
  name: mnli
  labels: [entailment, neutral, contradiction]
  aliases: {entailment: ["0"], neutral: ["1"], contradiction: ["2"]}
  metrics: [accuracy]
  pairs: true
  columns: {text: [sentence1, premise], text_pair: [sentence2, hypothesis], label: [gold_label, label]}
  cached: first
  query_length: 32
  companions: {dev: [dev_mismatched], test: [test_mismatched, ax]}
  submission: {test: MNLI-m.tsv, test_mismatched: MNLI-mm.tsv, ax: AX.tsv}
  source:
    name: mnli
    folders: [glue/MNLI, glue_data/MNLI, MNLI]
    files:
      train: [train.tsv]
      dev: [dev_matched.tsv]
      dev_mismatched: [dev_mismatched.tsv]
      test: [test_matched.tsv]
      test_mismatched: [test_mismatched.tsv]
      ax: [../diagnostic/diagnostic.tsv, ../diagnostic/AX.tsv, ../AX/AX.tsv, diagnostic.tsv, AX.tsv]
    quoting: false
    hub: nyu-mll/glue
    hub_splits:
      train: mnli/train
      dev: mnli/validation_matched
      dev_mismatched: mnli/validation_mismatched
      test: mnli/test_matched
      test_mismatched: mnli/test_mismatched
      ax: ax/test
