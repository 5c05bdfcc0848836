defaults: [common/inference, _self_]
checkpoint: null        # a run, an export, a model folder, a Hub id or a foreign checkpoint
index: null             # a passage cache to answer from
retriever: null         # a copy or an export of the cache's embedding model; false: BM25 alone
pooling: null           # auto, pooler, mean or first: serve vectors, as for a model without a task head
max_length: null        # tokens per input; default: as in training
host: 127.0.0.1         # 0.0.0.0 lets other machines in, if they send the key in BERTLAB_API_KEY
auth: true              # false: listen beyond this machine even without a key
port: 8080              # the port to listen on; 0 takes any free one
max_body_bytes: 2000000 # the largest request that is accepted
max_inputs: 2048        # the most texts or pairs in one request
max_tokens: 32768       # the longest text that is accepted where all of it is read, as by a tagger
max_requests: 128       # the most requests that may be running or waiting
timeout: 20             # seconds for a request's body to arrive, and for requests to finish after SIGTERM
