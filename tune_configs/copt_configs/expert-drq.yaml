# DrQ-v2's state-based settings for an easy task: 1.1 million control steps at action repeat 2.
env: {id: dm_control/cartpole-swingup, action_repeat: 2}
method: expert-paper
env_steps: 550_000
