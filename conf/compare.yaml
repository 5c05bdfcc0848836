runs: null    # a run, a sweep or a folder of them, or a [list]
out: null     # where the tables and report.html go; default: the first of `runs`
format: table # what to print: table, markdown, latex, csv or json
by: null      # the [keys] that make a row of a paper's table; all other settings are chosen on dev
labels: null  # with `by`: your names for keys, values, tasks and metrics, as in {model:Encoder,bert_base:BERT}
split: null   # with `by`: the split to show; default: test if all chosen runs have it, else dev
figure: null  # with `by`: draw the scores against latency, which is measured now, or against parameters
batch_size: 1 # for figure=latency: examples at a time
precision: 32 # for figure=latency: 32, auto (the fastest on this hardware), tf32, 16 or bf16
accelerator: auto # for figure=latency: auto, cpu, cuda or mps
