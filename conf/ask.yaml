defaults: [common/input, common/inference, _self_]
checkpoint: null   # a model that ranks passages or extracts answers
index: null        # a passage cache
passages: null     # a folder or a file to search, in place of a cache; data.text_pair names its column
retriever: null    # an embedding model for the first stage; default: the cache's own; false: BM25 alone
question: null     # one question, whose answers are printed
input: null        # a table or plain lines of questions, in place of one question
out: null          # for input: a new .csv or .jsonl file; default: one under outputs/
candidates: 100    # how many passages the first stage hands to the model
top_k: 5           # how many answers are kept
label: null        # for a classifier: the class whose probability ranks the passages
