defaults: [common/inference, _self_]
checkpoint: null        # a run, a model folder, a Hub id or a foreign checkpoint
index: null             # a passage cache to answer from
pooling: null           # auto, pooler, mean or first: serve vectors, as for a model without a task head
max_length: null        # tokens per input; default: as in training
host: 127.0.0.1         # 0.0.0.0 lets other machines in; BERTLAB_API_KEY then keeps strangers out
port: 8080              # the port to listen on; 0 takes any free one
max_body_bytes: 2000000 # the largest request that is accepted
max_inputs: 512         # the most texts or pairs in one request
max_requests: 128       # the most requests that may be running or waiting
