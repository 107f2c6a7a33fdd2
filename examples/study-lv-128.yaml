# The published network and recipe with IN, on Sunnybrook's central 128x128 pixels at five angles.
# docs/study.md has the import command.
store: lv128.h5
norms: [in]
batch_sizes: [1]
lrs: [0.1]
train: {rotate_step: 30}
