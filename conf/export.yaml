checkpoint: null # a model with a task head: a run, a model folder, a Hub id or a foreign checkpoint
out: null        # the folder to write; it must be new or empty
int8: false      # quantise the weights of the linear layers, for CPUs
