# Without a penalty, PGAPI trusts a shortcut that its second data set never tried.
algorithm: pgapi
mdp: [shortcut, linear-mixture]
x: iterations
iterations: [100, 300, 1000, 3000, 10000]
bonus: [0, 0.1]
