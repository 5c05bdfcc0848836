name: wandb    # online when you are logged in, else offline
project: bertlab
entity: null
group: null
run_name: null # default: the name of the run folder
dir: null      # where W&B keeps its files; default: the run folder
