store: phantoms.h5
folds: 2
holdout: [synthetic-05]
norms: [bn]
batch_sizes: [2]
lrs: [0.3]
model: {levels: 2, features: 4}
train: {steps: 150, rotate_max: 10, rotate_step: 10}
