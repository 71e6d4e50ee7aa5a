# The gap against the number of demonstrations, at five iterations.
algorithm: tabular
mdp: [cliff, grid, random]
x: demos
y: [gap, worst_case_gap]
demos: [10, 30, 100, 300, 1000, 3000]
control: true
