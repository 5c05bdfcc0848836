runs: null    # a run, a sweep or a folder of them, or a [list]
out: null     # where the tables and report.html go; default: the first of `runs`
format: table # what to print: table, markdown, csv or json
