defaults: [common/input, common/inference, _self_]
checkpoint: null   # a run, an export, a model folder, a Hub id or a foreign checkpoint
input: null        # a table in any format that training reads, or plain lines
out: null          # a .csv or .jsonl file, or a folder; default: a new one under outputs/
format: null       # jsonl or csv; default: by the name of out, else jsonl
keep: null         # the input's columns to copy: all, or a [list]
overwrite: false   # replace predictions that are already in `out`
index: null        # a passage cache to answer from
