"""Tests of scalers on small, randomly initialized Hugging Face models, and of `CalibratedModel`."""

import subprocess
import sys
from functools import cache

import pytest
import torch
import transformers as hf
from torch import distributed, nn
from torch.testing import assert_close

import calibrant.torch as ct
from calibrant.exceptions import (
    ExportError,
    InvalidInputError,
    InvalidParameterError,
    SavedFileError,
)
from calibrant.torch.huggingface import CalibratedModel

pytestmark = pytest.mark.slow


def fit_temperature(model, batch, **options):
    return ct.TemperatureScaler(model, **options).fit([batch]).calibrator_.temperature_


def fit_expected_temperature(logits, labels):
    """Fit the flattened token logits, and return the temperature as a `pytest.approx`."""
    return pytest.approx(fit_temperature(None, (logits.flatten(0, 1), labels.flatten())), rel=1e-5)


@cache
@torch.no_grad()
def make_gpt2_case():
    """Return a GPT-2 model, and token sequences sampled from it at temperature 2."""
    torch.manual_seed(0)
    config_options = {
        "vocab_size": 12,
        "n_embd": 16,
        "n_layer": 1,
        "n_head": 1,
        "initializer_range": 0.3,
    }
    config = hf.GPT2Config(**config_options, bos_token_id=0, eos_token_id=0)
    model = hf.GPT2LMHeadModel(config).eval()
    tokens = torch.randint(12, (200, 1))
    for _ in range(11):
        p = (model(tokens).logits[:, -1] / 2).softmax(dim=1)
        tokens = torch.cat([tokens, p.multinomial(1)], dim=1)
    return model, tokens


class LogitsOnlyWrapper(nn.Module):
    def __init__(self, base_model):
        super().__init__()
        self.base_model = base_model

    def forward(self, input_ids):
        return self.base_model(input_ids).logits


class LabelForwardingWrapper(LogitsOnlyWrapper):
    def forward(self, input_ids, labels=None):
        return self.base_model(input_ids, labels=labels, return_dict=False)


@pytest.fixture
def process_group(tmp_path):
    distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


WRAPPERS = {
    "unwrapped": lambda model: model,
    "parallel": nn.DataParallel,
    "distributed": nn.parallel.DistributedDataParallel,
    "compiled": lambda model: torch.compile(nn.DataParallel(model), backend="eager"),
    "label-forwarding": lambda model: nn.DataParallel(LabelForwardingWrapper(model)),
}


@pytest.mark.parametrize(
    "wrap", [*WRAPPERS.values(), LogitsOnlyWrapper], ids=[*WRAPPERS, "logits-only"]
)
def test_causal_lm_labels_are_shifted_inside_wrappers(wrap, process_group):
    model, tokens = make_gpt2_case()
    labels = tokens.masked_fill(torch.arange(12) < 3, -100)
    expected = fit_expected_temperature(model(tokens).logits[:, :-1], labels[:, 1:])
    assert expected.expected == pytest.approx(2, rel=0.15)
    batch = {"input_ids": tokens, "labels": labels, "source": ["a"] * 200}
    with torch.compiler.set_stance("force_eager"):
        assert fit_temperature(wrap(model), batch) == expected
        assert fit_temperature(wrap(model), (tokens, labels)) == expected
        assert fit_temperature(wrap(model), (tokens[:, :-1], labels[:, 1:])) == expected


def test_causal_lm_labels_are_shifted_with_inputs_embeds():
    model, tokens = make_gpt2_case()
    batch = {"inputs_embeds": model.transformer.wte(tokens), "labels": tokens}
    assert fit_temperature(model, batch) == fit_expected_temperature(
        model(tokens).logits[:, :-1], tokens[:, 1:]
    )


def test_custom_model_labels_are_shifted_only_for_next_token_prediction():
    torch.manual_seed(0)
    steps = (torch.rand(100, 20) < 0.3).long() + 1
    tokens, weights = steps.cumsum(dim=1) % 7, 3 * torch.eye(7) + torch.randn(7, 7)
    next_token_model, same_token_model = (
        nn.Embedding.from_pretrained(weight) for weight in (weights.roll(1, 1), weights)
    )
    assert fit_temperature(next_token_model, (tokens, tokens)) == fit_expected_temperature(
        next_token_model(tokens[:, :-1]), tokens[:, 1:]
    )
    assert fit_temperature(same_token_model, (tokens, tokens)) == fit_expected_temperature(
        same_token_model(tokens), tokens
    )


def make_bart():
    config_options = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.3}
    return hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=12, **config_options))


def make_t5():
    config_options = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 1}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=12, decoder_start_token_id=0, **config_options)
    )


@cache
@torch.no_grad()
def make_seq2seq_case(make_model):
    """Return an encoder-decoder, source tokens, labels sampled at temperature 2, and the logits."""
    torch.manual_seed(0)
    model, source = make_model().eval(), torch.randint(3, 12, (100, 6))
    target = torch.full((100, 1), model.config.decoder_start_token_id)
    for _ in range(6):
        p = (model(source, decoder_input_ids=target).logits[:, -1] / 2).softmax(dim=1)
        target = torch.cat([target, p.multinomial(1)], dim=1)
    labels = target[:, 1:].masked_fill(torch.arange(6) == 5, -100)
    return model, source, labels, model(source, labels=labels).logits


@pytest.mark.parametrize("make_model", [make_bart, make_t5])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_encoder_decoder_receives_labels(make_model, wrap, process_group):
    model, source, labels, logits = make_seq2seq_case(make_model)
    expected = fit_expected_temperature(logits, labels)
    batch = {"input_ids": source, "labels": labels}
    with torch.compiler.set_stance("force_eager"):
        assert fit_temperature(wrap(model), batch) == expected
        remapped_labels = labels.masked_fill(labels < 0, 255)
        assert fit_temperature(wrap(model), (source, remapped_labels), ignore_index=255) == expected
        scaler = ct.TemperatureScaler(wrap(model))
        actual = scaler.fit_predict([batch])
        assert_close(actual, (logits / expected.expected).log_softmax(dim=-1))
        assert_close(scaler(**batch), actual)


def test_encoder_decoder_wrapper_requires_labels_or_decoder_inputs():
    model, source, labels, logits = make_seq2seq_case(make_bart)
    with pytest.raises(InvalidInputError, match="cannot pass it the labels"):
        fit_temperature(LogitsOnlyWrapper(model), (source, labels))

    class TeacherForcingWrapper(LogitsOnlyWrapper):
        def forward(self, source, target):
            return self.base_model(source, decoder_input_ids=target)

    target = model.prepare_decoder_input_ids_from_labels(labels)
    actual = fit_temperature(TeacherForcingWrapper(model), (source, target, labels))
    assert actual == fit_expected_temperature(logits, labels)


VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]
TEXTS = ["a b c", "g g", "d e f a"]


def fit_bert_scaler(auto_class, k, tmp_path, scaler_class=ct.AutoScaler, multilabel=False):
    torch.manual_seed(0)
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
    tokenizer = hf.BertTokenizer.from_pretrained(tmp_path)
    config_options = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = hf.BertConfig(vocab_size=12, num_labels=k, initializer_range=1.0, **config_options)
    model = auto_class.from_config(config).eval()
    tokens = torch.randint(12, (300, 5))
    z = model(tokens).logits.detach() / 3
    if multilabel or k == 1:
        labels = z.sigmoid().bernoulli()
    else:
        labels = torch.distributions.Categorical(logits=z).sample()
    return scaler_class(model).fit(tokens, labels), tokenizer


def predict_pipeline_scores(pipeline):
    rows = pipeline(TEXTS, top_k=None)
    sorted_rows = [sorted(row, key=lambda entry: entry["label"]) for row in rows]
    return torch.tensor([[entry["score"] for entry in row] for row in sorted_rows])


@pytest.mark.parametrize(("k", "multilabel"), [(1, False), (2, False), (3, False), (3, True)])
def test_pipeline_returns_calibrated_scores_before_and_after_saving(k, multilabel, tmp_path):
    auto_class, directory = hf.AutoModelForSequenceClassification, tmp_path / "saved"
    scaler, tokenizer = fit_bert_scaler(auto_class, k, tmp_path, multilabel=multilabel)
    z = scaler(**tokenizer(TEXTS, padding=True, return_tensors="pt")).detach()
    expected = z.sigmoid() if multilabel or k == 1 else z.softmax(dim=1)

    pipeline = hf.pipeline("text-classification", CalibratedModel(scaler), tokenizer=tokenizer)
    assert_close(predict_pipeline_scores(pipeline), expected)
    pipeline.save_pretrained(directory)
    pipeline = hf.pipeline("text-classification", str(directory))
    assert_close(predict_pipeline_scores(pipeline), expected)
    auto_class.from_pretrained(directory).save_pretrained(tmp_path / "resaved")
    reloaded_model = CalibratedModel.from_pretrained(tmp_path / "resaved")
    pipeline = hf.pipeline("text-classification", reloaded_model, tokenizer=tokenizer)
    assert_close(predict_pipeline_scores(pipeline), expected)


def test_token_classifier_reloads_as_float64(tmp_path):
    auto_class = hf.AutoModelForTokenClassification
    scaler, tokenizer = fit_bert_scaler(auto_class, 3, tmp_path, ct.IsotonicRegressionScaler)
    CalibratedModel(scaler).save_pretrained(tmp_path)
    model = auto_class.from_pretrained(tmp_path, dtype=torch.float64)
    assert model.dtype == torch.float64
    actual = hf.pipeline("token-classification", model, tokenizer=tokenizer)(TEXTS[0])
    expected = scaler(**tokenizer(TEXTS[0], return_tensors="pt")).exp().amax(dim=-1)[0, 1:-1]
    assert [entity["score"] for entity in actual] == pytest.approx(expected.tolist(), abs=1e-3)


def test_calibrated_and_uncalibrated_directories_are_not_interchangeable(tmp_path):
    scaler, _ = fit_bert_scaler(hf.AutoModelForSequenceClassification, 2, tmp_path)
    CalibratedModel(scaler).save_pretrained(tmp_path / "saved")
    with pytest.raises(OSError, match="no file named"):
        hf.BertForSequenceClassification.from_pretrained(tmp_path / "saved")
    code = "import transformers as hf; hf.AutoConfig.from_pretrained('saved')"
    stderr = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True).stderr
    assert b"model type `calibrant`" in stderr

    scaler.model.save_pretrained(tmp_path / "base_model")
    with pytest.raises(ExportError, match="contains an uncalibrated model"):
        CalibratedModel(scaler).save_pretrained(tmp_path / "base_model")
    with pytest.raises(SavedFileError, match="not a calibrated model"):
        CalibratedModel.from_pretrained(tmp_path / "base_model")
    with pytest.raises(InvalidParameterError, match="Hugging Face classifier"):
        CalibratedModel(ct.AutoScaler(make_gpt2_case()[0]))
