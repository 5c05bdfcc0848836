_target_: hydra_plugins.bertlab_sweeper.BertlabSweeper
tasks: 0 # set when the sweep is launched
