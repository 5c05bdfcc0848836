runs: null # a folder of `eval split=test` runs, or a [list]
out: submission.zip
overwrite: false
