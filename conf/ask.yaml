defaults: [common/input, common/inference, _self_]
checkpoint: null   # a model that ranks passages or extracts answers
index: null        # the model's passage cache
passages: null     # a file of passages to search, in place of a cache; data.text_pair names its column
question: null     # one question, whose answers are printed
input: null        # a table or plain lines of questions, in place of one question
out: null          # for input: a new .csv or .jsonl file; default: one under outputs/
candidates: 100    # how many passages BM25 hands to the model
top_k: 5           # how many answers are kept
label: null        # for a classifier: the class whose probability ranks the passages
