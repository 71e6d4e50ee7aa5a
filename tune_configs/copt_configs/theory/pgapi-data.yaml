# The gap against the size of the second data set.
algorithm: pgapi
mdp: linear-mixture
x: data
data: [3, 10, 30, 100, 300, 1000]
bonus: [0, 0.1]
iterations: 3000
demos: 10000
