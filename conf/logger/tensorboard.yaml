name: tensorboard
dir: null # default: tensorboard/ in the run folder
