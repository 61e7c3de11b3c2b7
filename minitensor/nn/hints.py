"""What to write for the names in `torch.nn` and `torch.optim` that we lack or spell otherwise."""

from minitensor.tensor.hints import TENSOR, Hints, by_name

_METHODS = {
    "ReLU": "relu()",
    "ReLU6": "relu6()",
    "LeakyReLU PReLU": "leaky_relu(slope)",
    "ELU": "elu()",
    "CELU": "celu()",
    "SELU": "selu()",
    "GELU": "gelu('none')",
    "SiLU": "silu()",
    "Mish": "mish()",
    "Sigmoid": "sigmoid()",
    "Tanh": "tanh()",
    "Softplus": "softplus()",
    "Softsign": "softsign()",
    "LogSigmoid": "logsigmoid()",
    "Hardtanh": "hardtanh()",
    "Hardswish": "hardswish()",
    "Hardsigmoid": "hardsigmoid()",
    "Softmax": "softmax(dim)",
    "Softmin": "softmin(dim)",
    "LogSoftmax": "log_softmax(dim)",
    "Flatten": "flatten(1)",
    "Unflatten": "unflatten(dim, sizes)",
    "MaxPool1d MaxPool2d MaxPool3d": "max_pool2d(sizes)",
    "AvgPool1d AvgPool2d AvgPool3d": "avg_pool2d(sizes)",
    "AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d": "adaptive_avg_pool2d(sizes)",
    "AdaptiveMaxPool1d AdaptiveMaxPool2d AdaptiveMaxPool3d": "adaptive_max_pool2d(sizes)",
    "Upsample": "interpolate(scale_factor=factor, mode='nearest')",
    "UpsamplingNearest2d": "interpolate(scale_factor=factor, mode='nearest')",
    "UpsamplingBilinear2d": "interpolate(scale_factor=factor, align_corners=True)",
    "MaxUnpool2d": "max_unpool2d(indices, sizes)",
    "Unfold": "unfold(dim, size, step), for each axis",
    "PixelShuffle": "pixel_shuffle(factor)",
    **{
        f"{kind}Pad1d {kind}Pad2d {kind}Pad3d": "pad(padding, mode)"
        for kind in ("Zero", "Constant", "Reflection", "Replication", "Circular")
    },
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

_AS_FUNCTIONS = {
    "GLU": "glu",
    "Threshold": "threshold",
    "Hardshrink": "hardshrink",
    "Softshrink": "softshrink",
    "Tanhshrink": "tanhshrink",
    "PixelUnshuffle": "pixel_unshuffle",
    "CosineSimilarity": "cosine_similarity",
    "PairwiseDistance": "pairwise_distance",
    "MarginRankingLoss": "margin_ranking_loss",
    "TripletMarginLoss": "triplet_margin_loss",
    "GaussianNLLLoss": "gaussian_nll_loss",
    "PoissonNLLLoss": "poisson_nll_loss",
}

NN: Hints = {
    **{layer: by_name(TENSOR)[function] for layer, function in _AS_FUNCTIONS.items()},
    **{names: f"the method x.{call}" for names, call in _METHODS.items()},
    "Module": "a plain class with __call__; nn.state.get_parameters(model) finds its tensors",
    "Parameter parameter": "a tensor with requires_grad=True",
    "Buffer": "a tensor with requires_grad=False",
    "Sequential": "a list of callables, and x.sequential(layers)",
    "ModuleList ParameterList": "a list",
    "ModuleDict ParameterDict": "a dict",
    "Identity": "lambda x: x",
    "functional": "the methods of Tensor, such as x.relu()",
    "init": "weight.assign(Tensor.kaiming_uniform(weight.shape)) and its like",
    "utils": "nn.optim.clip_grad_norm_",
    "LazyLinear LazyConv1d LazyConv2d LazyBatchNorm1d LazyBatchNorm2d": "the layer without Lazy, "
    "and give it the size of its input",
    "Bilinear": "Tensor.einsum('bi,oij,bj->bo', a, weight, b)",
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
    "train eval training": "Tensor.train(mode), which holds for the thread",
    "half float bfloat16 double": "nn.state.cast(layer, dtype)",
    "to cuda cpu": "nn.state.cast(layer, dtype), or to_(device) on each of its parameters",
    "requires_grad_": "requires_grad_ on each of nn.state.get_parameters(layer)",
    "apply children modules named_children named_modules": "vars(model) for its layers, or "
    "nn.state.get_state_dict(model) for its tensors",
    "register_buffer register_parameter add_module": "a plain attribute",
    "register_forward_hook register_forward_pre_hook": "a function that calls the layer",
    "reset_parameters from_pretrained": "layer.weight.assign(values)",
    "flatten_parameters": "the layer as it is: the compiler chooses the layout",
    "zero_grad": "optimizer.zero_grad()",
}

OPTIM: Hints = {
    "lr_scheduler": "the schedules in nn.optim itself, such as nn.optim.CosineAnnealingLR",
    "LRScheduler": "LRSchedule",
    "LinearLR": "WarmupLR or LambdaLR",
    "ExponentialLR": "StepLR(optimizer, 1, gamma)",
    "ConstantLR MultiStepLR PolynomialLR CyclicLR CosineAnnealingWarmRestarts SequentialLR "
    "ChainedScheduler MultiplicativeLR": "LambdaLR",
    "Adagrad Adadelta Rprop": "RMSprop",
    "ASGD": "SGD",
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
