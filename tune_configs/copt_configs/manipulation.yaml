# A robot arm puts a puck where a new goal appears, from ten recordings that stop at success. Needs the robotics extra.
env: metaworld/pick-place
method: copt-ail
env_steps: 50_000
evaluation: {episodes: 20}
