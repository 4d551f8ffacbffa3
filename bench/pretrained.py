"""Pretrained models from Hugging Face, with batches and a loss for each.

Needs `transformers<5` and `tf-keras`, and downloads the weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import transformers
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from transformers.modeling_tf_pytorch_utils import load_pytorch_state_dict_in_tf2_model

transformers.logging.set_verbosity_error()

MODELS = {
    "t5-small": ("google-t5", "TFAutoModelForSeq2SeqLM"),
    "flan-t5-small": ("google", "TFAutoModelForSeq2SeqLM"),
    "distilgpt2": ("distilbert", "TFAutoModelForCausalLM"),
    "all-MiniLM-L6-v2": ("sentence-transformers", "TFAutoModel"),
}
PAIRS = [
    ("The house is wonderful.", "Das Haus ist wunderbar."),
    (
        "We missed the last train and walked home.",
        "Wir verpassten den letzten Zug und liefen heim.",
    ),
    ("She reads a book every week.", "Sie liest jede Woche ein Buch."),
    ("It rained all night.", "Es regnete die ganze Nacht."),
    ("Prices rose by three percent in March.", "Die Preise stiegen im März um drei Prozent."),
    ("Where is the nearest station?", "Wo ist der nächste Bahnhof?"),
    ("The committee has not yet decided.", "Der Ausschuss hat noch nicht entschieden."),
    ("My brother repairs old bicycles.", "Mein Bruder repariert alte Fahrräder."),
    ("Please close the window.", "Bitte schließen Sie das Fenster."),
    ("The children are playing in the garden.", "Die Kinder spielen im Garten."),
    ("Nobody knew the answer.", "Niemand wusste die Antwort."),
    ("The bridge was built in 1907.", "Die Brücke wurde 1907 gebaut."),
    ("Our flight leaves at six.", "Unser Flug geht um sechs."),
    ("He forgot his keys again.", "Er hat wieder seine Schlüssel vergessen."),
    ("The soup needs more salt.", "Die Suppe braucht mehr Salz."),
    ("Two of the windows were broken.", "Zwei der Fenster waren kaputt."),
    ("I will call you tomorrow.", "Ich rufe dich morgen an."),
    ("The museum is closed on Mondays.", "Das Museum ist montags geschlossen."),
    ("They sold the farm last winter.", "Sie verkauften den Hof im letzten Winter."),
    ("This road leads to the coast.", "Diese Straße führt zur Küste."),
    ("Could you speak more slowly?", "Könnten Sie langsamer sprechen?"),
    ("The results surprised everyone.", "Die Ergebnisse überraschten alle."),
]
BATCH, LENGTH = 2, 24
Batch = dict[str, np.ndarray]


def load(name: str) -> Any:
    """In the global policy, and with no dropout, so that two runs can be compared step by step."""
    owner, kind = MODELS[name]
    config = transformers.AutoConfig.from_pretrained(f"{owner}/{name}")
    config.update({key: 0.0 for key in vars(config) if "dropout" in key or "pdrop" in key})
    model = getattr(transformers, kind).from_config(config)
    model.build_in_name_scope()
    # from_pretrained cannot read safetensors into a TensorFlow model in transformers 4.57.
    weights = load_file(hf_hub_download(f"{owner}/{name}", "model.safetensors"))
    return load_pytorch_state_dict_in_tf2_model(model, weights, tf_inputs=False)


def batches(name: str) -> list[Batch]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{MODELS[name][0]}/{name}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def encode(texts: list[str]) -> Batch:
        found = tokenizer(texts, padding="max_length", max_length=LENGTH, truncation=True)
        return {key: np.int32(found[key]) for key in ("input_ids", "attention_mask")}

    def batch(pairs: list[tuple[str, str]]) -> Batch:
        english, german = map(list, zip(*pairs, strict=True))
        if "MiniLM" in name:
            return encode(english + german)
        if "t5" in name:
            inputs = encode([f"translate English to German: {text}" for text in english])
        else:
            inputs = encode(english)
        targets = encode(german) if "t5" in name else inputs
        return inputs | {"labels": np.where(targets["attention_mask"], targets["input_ids"], -100)}

    return [batch(PAIRS[start : start + BATCH]) for start in range(0, len(PAIRS), BATCH)]


def loss_of(model: Any) -> Callable[[Batch], Any]:
    def loss(batch: Batch) -> Any:
        outputs = model(batch, training=True)
        if "labels" in batch:
            return tf.reduce_mean(tf.cast(outputs.loss, tf.float32))
        # Each sentence should be nearest to its own translation.
        mask = tf.cast(batch["attention_mask"], tf.float32)[..., None]
        pooled = tf.reduce_sum(tf.cast(outputs.last_hidden_state, tf.float32) * mask, 1)
        english, german = tf.split(tf.math.l2_normalize(pooled, 1), 2)
        scores = 5 * tf.matmul(english, german, transpose_b=True)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(BATCH), scores)
        return tf.reduce_mean(losses)

    return loss
