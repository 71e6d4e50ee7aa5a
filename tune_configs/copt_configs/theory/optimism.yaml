# Without a bonus, OGAPI has to open the lock by chance.
algorithm: ogapi
mdp: [lock, linear-mixture]
x: iterations
iterations: [100, 300, 1000, 3000]
bonus: [0, 0.01, 0.03]
