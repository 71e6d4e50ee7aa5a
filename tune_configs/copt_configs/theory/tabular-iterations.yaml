# How far pretraining carries as the iterations grow. The worst-case gap cannot turn negative, as the gap can.
algorithm: tabular
mdp: [cliff, grid, random]
x: iterations
y: [gap, worst_case_gap]
iterations: [1, 3, 10, 30, 100, 300]
control: true
