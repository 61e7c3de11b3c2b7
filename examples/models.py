"""The models that the examples train and the benchmark times."""

from typing import TYPE_CHECKING

from minitensor import Tensor, nn

if TYPE_CHECKING:  # the benchmark runs these models in tinygrad too, which has no Mesh
    from minitensor import Mesh


class MLP:
    def __init__(self, inputs: int = 784, hidden: int = 512, classes: int = 10) -> None:
        sizes = [(inputs, hidden), (hidden, hidden), (hidden, classes)]
        self.layers = [nn.Linear(*size) for size in sizes]

    def __call__(self, x: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = layer(x).relu()
        return self.layers[-1](x)


class CNN:
    """For 28 x 28 images with one channel."""

    def __init__(self) -> None:
        self.conv1, self.norm1 = nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm(32)
        self.conv2, self.norm2 = nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm(64)
        self.head = nn.Linear(64 * 7 * 7, 10)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.norm1(self.conv1(x)).relu().max_pool2d()
        x = self.norm2(self.conv2(x)).relu().max_pool2d()
        return self.head(x.flatten(1))


class Block:
    def __init__(self, width: int, heads: int) -> None:
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def __call__(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        # Each head's query, key and value are neighbours, so splitting the weight splits the heads.
        qkv = self.qkv(self.norm1(x)).reshape(batch, length, self.heads, 3, -1)
        q, k, v = (qkv[:, :, :, part].transpose(1, 2) for part in range(3))
        attended = q.scaled_dot_product_attention(k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).reshape(batch, length, width))
        return x + self.down(self.up(self.norm2(x)).gelu())


class GPT:
    def __init__(self, vocabulary: int, context: int, width: int, heads: int, layers: int) -> None:
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = [Block(width, heads) for _ in range(layers)]
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def __call__(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(Tensor.arange(tokens.shape[1]))
        return self.head(self.norm(x.sequential(self.blocks)))

    def split_weights(self, mesh: "Mesh", axis: str) -> None:
        """Tensor parallelism: the first layer of each pair by outputs, the second by inputs."""
        for block in self.blocks:
            for first, second in ((block.qkv, block.out), (block.up, block.down)):
                first.weight.shard_(mesh, **{axis: 0})
                first.bias.shard_(mesh, **{axis: 0})
                second.weight.shard_(mesh, **{axis: 1})
