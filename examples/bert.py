"""BERT from glulam's layers, with Hugging Face's weights, as one engine for any batch and length.

python examples/bert.py
"""

import torch

import glulam
from glulam.functional import arange, select, shape, tanh, unsqueeze
from glulam.layers import MLP, BertAttention, Embedding, LayerNorm, Linear
from glulam.module import Module, ModuleList

NAME = "google-bert/bert-base-uncased"


class BertEmbedding(Module):
    def __init__(self, config, dtype):
        super().__init__()
        hidden = config.hidden_size
        self.vocab_embedding = Embedding(config.vocab_size, hidden, dtype)
        self.position_embedding = Embedding(config.max_position_embeddings, hidden, dtype)
        self.token_embedding = Embedding(config.type_vocab_size, hidden, dtype)
        self.embedding_ln = LayerNorm(hidden, config.layer_norm_eps, dtype=dtype)

    def forward(self, input_ids, token_type_ids):
        position_ids = unsqueeze(arange(0, shape(input_ids, 1), "int32"), 0)
        x = self.vocab_embedding(input_ids) + self.token_embedding(token_type_ids)
        return self.embedding_ln(x + self.position_embedding(position_ids))


class BertEncoderLayer(Module):
    def __init__(self, config, dtype):
        super().__init__()
        hidden = config.hidden_size
        self.attention = BertAttention(hidden, config.num_attention_heads, dtype=dtype)
        self.input_layernorm = LayerNorm(hidden, config.layer_norm_eps, dtype=dtype)
        # Hugging Face's "gelu" is the exact one, and TensorRT-LLM's is the approximation.
        activation = {"gelu": "gelu_erf"}.get(config.hidden_act, config.hidden_act)
        self.mlp = MLP(hidden, config.intermediate_size, activation, dtype=dtype)
        self.post_layernorm = LayerNorm(hidden, config.layer_norm_eps, dtype=dtype)

    def forward(self, x, attention_mask):
        x = self.input_layernorm(x + self.attention(x, attention_mask))
        return self.post_layernorm(x + self.mlp(x))


class BertModel(Module):
    def __init__(self, config, dtype):
        super().__init__()
        self.embedding = BertEmbedding(config, dtype)
        self.layers = ModuleList(
            [BertEncoderLayer(config, dtype) for _ in range(config.num_hidden_layers)]
        )
        self.pooler = Linear(config.hidden_size, config.hidden_size, dtype=dtype)

    def forward(self, input_ids, attention_mask, token_type_ids):
        """Each is [batch, length]. Gives each token's hidden state, and each row's pooled one."""
        x = self.embedding(input_ids, token_type_ids)
        for layer in self.layers:
            x = layer(x, attention_mask)
        return x, tanh(self.pooler(select(x, 1, 0)))


def from_hugging_face(theirs, dtype):
    """Our model with the weights of a `transformers.BertModel`."""
    with torch.device("meta"):  # which spares it random weights
        ours = BertModel(theirs.config, dtype)

    def copy(target, *sources):
        for name, parameter in target.named_parameters():
            parameter.value = torch.cat([getattr(source, name).detach() for source in sources])

    copy(ours.embedding.vocab_embedding, theirs.embeddings.word_embeddings)
    copy(ours.embedding.position_embedding, theirs.embeddings.position_embeddings)
    copy(ours.embedding.token_embedding, theirs.embeddings.token_type_embeddings)
    copy(ours.embedding.embedding_ln, theirs.embeddings.LayerNorm)
    for layer, source in zip(ours.layers, theirs.encoder.layer, strict=True):
        heads = source.attention.self
        copy(layer.attention.qkv, heads.query, heads.key, heads.value)
        copy(layer.attention.dense, source.attention.output.dense)
        copy(layer.input_layernorm, source.attention.output.LayerNorm)
        copy(layer.mlp.fc, source.intermediate.dense)
        copy(layer.mlp.proj, source.output.dense)
        copy(layer.post_layernorm, source.output.LayerNorm)
    copy(ours.pooler, theirs.pooler.dense)
    return ours


def build(model, backend="auto", usual=(2, 16), most=(32, 512)):
    """An engine for up to `most` rows and tokens. TensorRT tunes for the `usual` shape."""
    axes = {0: torch.export.Dim("batch", max=most[0]), 1: torch.export.Dim("length", max=most[1])}
    example = (torch.empty(usual, dtype=torch.int64, device="meta"),) * 3
    return glulam.build(model, backend=backend, example=example, dynamic_shapes=(axes,) * 3)


if __name__ == "__main__":
    import transformers

    theirs = transformers.BertModel.from_pretrained(NAME)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    engine = build(from_hugging_face(theirs, "float32"), "torch")
    print(engine)

    texts = ["A glulam beam is many thin boards, glued into one.", "It is strong."]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    hidden, pooled = engine(**inputs)
    error = (hidden - theirs(**inputs).last_hidden_state).abs().max().item()
    print(f"{list(hidden.shape)} and {list(pooled.shape)}, at most {error:.1e} from transformers")
    assert error < 1e-4
