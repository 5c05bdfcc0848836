# With every key null, a run is ordinary fine-tuning. Any value makes it a distillation.
alpha: null          # weight of the teacher's logits; default 1.1
beta: null           # weight of the teacher's upper-layer states; default 4 with join=match, 0.5 with plain, 0 with frozen
gamma: null          # weight of the labels; default 0.7
temperature: null    # softens the teacher's and the student's probabilities; default 2
sep_layers: null     # lower layers that see the two texts apart, or auto; default: 3/4 of the depth; none for one text, or with model.num_hidden_layers
keep: null           # with sep_layers=auto: the share of the teacher's score to keep; default 0.98
positions: null      # the second text's position ids: offset (default) or restart
teacher: null        # the teacher: a fine-tuned run, folder or Hub id; default: one is trained first and shared
labeller: null       # an int8 export of the teacher, which works out its logits faster; beta is then 0
teachers_dir: null   # where teachers that were trained first are kept; default: outputs/teachers
start: null          # the student's first weights: teacher (default where they fit), pretrained, upper, or pruned to the model.* sizes
join: null           # how the texts meet: match, plain, or frozen, which leaves the cached text as it is; default: frozen for ranking, else match
lr: null             # the student's learning rate; default: `lr`
joint_lr_scale: null # multiplies the student's rate from the first joint layer up; default: 5 with a teacher, but 1 with join=plain
train_separated: null # whether the separated layers learn; default: true, but with join=frozen they stay as the teacher's
epochs: null         # the student's epochs; default: `epochs`
unlabelled: null     # a file, folder, glob or [list] of further inputs, for the teacher to label
augment: null        # from the second epoch on, this share of the updates has altered texts, which the teacher labels
losses: null         # your own terms: distill.losses.NAME._target_=CLASS, distill.losses.NAME.weight=1
