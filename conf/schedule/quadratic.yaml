# NovoGrad's, from Jasper's recipe.
name: polynomial
warmup: 0 # a share of all updates, or a number of them
power: 2
floor: 1.0e-5 # the lowest rate
