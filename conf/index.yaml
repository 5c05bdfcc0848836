defaults: [common/input, common/inference, _self_]
checkpoint: null     # a reranker or a question-answering model; one with separated layers also stores its states
input: null          # a folder of Markdown, HTML, text or tables; or files: documents, tables or plain lines
out: null            # the cache's folder; an existing cache is brought level with the input
retriever: null      # an embedding model, whose vectors are fused with BM25; default: the cache's own; false: none
remove: null         # [ids or sources] to delete
passage_length: null # the most tokens in a passage; default: 200 for documents, and for rows what the model takes
keep: all            # the columns and front matter that answers carry: all, or [names]
dtype: null          # of the states: fp32 (the default for a new cache), fp16, int8 or compressed
