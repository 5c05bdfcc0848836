defaults: [common/input, common/inference, _self_]
checkpoint: null   # any encoder: a run, an export, a model folder, a Hub id or a foreign checkpoint
input: null        # a table with text_a and optional text_b, any other table of texts, or plain lines
out: null          # the folder to write; it must be new or empty
pooling: auto      # pooler, mean or first; auto is the model's own pooling, else the mean
layer: -1          # 0 is the embeddings, 1 the lowest layer, -1 the top one
normalize: null    # scale each row of cls_emb.npy to length 1; default: where the model's own pooling does
prompt_name: null  # which of a sentence-transformers model's prompts goes before each text; default: its default one
tokens: false      # also write each token's vector, in top_layer_emb.npy and offsets.npy
preset: null       # ernie: what ERNIE's own code writes, which is pooling=pooler tokens=true
