defaults: [common/input, common/inference, _self_]
checkpoint: null  # a run, export or model folder with separated layers
input: null       # passages: a table in any format that training reads, or plain lines
out: null         # the cache's folder; an existing cache is extended
dtype: null       # fp32 (the default for a new cache), fp16, int8 or compressed
