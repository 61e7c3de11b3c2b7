"""What to write for the names in `torch.nn` and `torch.optim` that we lack or spell otherwise."""

from minitensor.tensor.hints import Hints

_METHODS = {
    "ReLU": "relu()",
    "ReLU6": "relu6()",
    "LeakyReLU": "leaky_relu(slope)",
    "ELU": "elu()",
    "SELU": "selu()",
    "GELU": "gelu('none')",
    "SiLU": "silu()",
    "Mish": "mish()",
    "Sigmoid": "sigmoid()",
    "Tanh": "tanh()",
    "Softplus": "softplus()",
    "Hardswish": "hardswish()",
    "Hardsigmoid": "hardsigmoid()",
    "Softmax": "softmax(dim)",
    "LogSoftmax": "log_softmax(dim)",
    "Flatten": "flatten(1)",
    "Unflatten": "unflatten(dim, sizes)",
    "MaxPool1d MaxPool2d MaxPool3d": "max_pool2d(sizes)",
    "AvgPool1d AvgPool2d AvgPool3d": "avg_pool2d(sizes)",
    "AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d": "adaptive_avg_pool2d(sizes)",
    "AdaptiveMaxPool1d AdaptiveMaxPool2d AdaptiveMaxPool3d": "adaptive_max_pool2d(sizes)",
    "Upsample": "interpolate(scale_factor=factor, mode='nearest')",
    "PixelShuffle": "pixel_shuffle(factor)",
    "ZeroPad2d ConstantPad2d ReflectionPad2d ReplicationPad2d": "pad(padding, mode)",
    "CrossEntropyLoss": "cross_entropy(y)",
    "NLLLoss": "nll_loss(y)",
    "MSELoss": "mse_loss(y)",
    "L1Loss": "l1_loss(y)",
    "HuberLoss SmoothL1Loss": "huber_loss(y)",
    "KLDivLoss": "kl_div(y)",
    "CTCLoss": "ctc_loss(targets, input_lengths, target_lengths)",
    "BCELoss": "binary_crossentropy(y)",
    "BCEWithLogitsLoss": "binary_crossentropy_logits(y)",
}

NN: Hints = {
    **{names: f"the method x.{call}" for names, call in _METHODS.items()},
    "Module": "a plain class with __call__; nn.state.get_parameters(model) finds its tensors",
    "Parameter": "a tensor with requires_grad=True",
    "Buffer": "a tensor with requires_grad=False",
    "Sequential": "a list of callables, and x.sequential(layers)",
    "ModuleList ParameterList": "a list",
    "ModuleDict ParameterDict": "a dict",
    "Identity": "lambda x: x",
    "functional": "the methods of Tensor, such as x.relu()",
    "init": "weight.assign(Tensor.kaiming_uniform(weight.shape)) and its like",
    "utils": "nn.optim.clip_grad_norm_",
    "Conv3d": "nn.Conv2d with three kernel sizes",
    "ConvTranspose3d": "nn.ConvTranspose2d with three kernel sizes",
    "InstanceNorm1d InstanceNorm2d InstanceNorm3d": "nn.InstanceNorm(features, affine=False)",
    "SyncBatchNorm": "nn.BatchNorm, which normalises over all devices",
    "Dropout1d Dropout2d Dropout3d": "x * Tensor.ones(*x.shape[:2], 1, 1).dropout(p)",
    "EmbeddingBag": "nn.Embedding, and a sum",
    "RNN RNNCell": "nn.GRU, nn.LSTM or scan",
    "Transformer TransformerEncoder TransformerEncoderLayer TransformerDecoder "
    "TransformerDecoderLayer": "nn.MultiheadAttention, nn.LayerNorm and nn.Linear",
    "DataParallel parallel": "x.shard(devices, axis=0), and weight.to_(devices)",
}

LAYER: Hints = {
    "forward": "layer(x)",
    "parameters buffers": "nn.state.get_parameters(layer)",
    "state_dict named_parameters named_buffers": "nn.state.get_state_dict(layer)",
    "load_state_dict": "nn.state.load_state_dict(layer, tensors)",
    "train eval": "Tensor.train(mode), which holds for the thread",
    "half float bfloat16 double": "nn.state.cast(layer, dtype)",
    "to cuda cpu": "nn.state.cast(layer, dtype), or to_(device) on each of its parameters",
    "requires_grad_": "requires_grad_ on each of nn.state.get_parameters(layer)",
    "zero_grad": "optimizer.zero_grad()",
}

OPTIM: Hints = {
    "lr_scheduler": "the schedules in nn.optim itself, such as nn.optim.CosineAnnealingLR",
    "LRScheduler": "LRSchedule",
    "LinearLR": "WarmupLR or LambdaLR",
    "ExponentialLR": "StepLR(optimizer, 1, gamma)",
    "ConstantLR MultiStepLR PolynomialLR CyclicLR CosineAnnealingWarmRestarts SequentialLR "
    "ChainedScheduler": "LambdaLR",
    "Adagrad Adadelta": "RMSprop",
    "Adamax NAdam RAdam Adafactor": "Adam or AdamW",
}

OPTIMIZER: Hints = {
    "param_groups add_param_group": "optimizer.lr and optimizer.params, or an OptimizerGroup",
    "state_dict": "nn.state.get_state_dict(optimizer)",
    "load_state_dict": "nn.state.load_state_dict(optimizer, tensors)",
}

SCHEDULE: Hints = {
    "get_last_lr": "optimizer.lr.item()",
    "last_epoch": "schedule.steps",
    "state_dict": "nn.state.get_state_dict(schedule)",
    "load_state_dict": "nn.state.load_state_dict(schedule, tensors)",
}
