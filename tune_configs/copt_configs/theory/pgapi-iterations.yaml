# The gap falls with the iterations, to a floor that falls with more demonstrations.
algorithm: pgapi
mdp: linear-mixture
x: iterations
iterations: [100, 300, 1000, 3000, 10000]
demos: [10, 100, 1000]
