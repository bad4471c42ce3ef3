"""A calibrated classifier as a Hugging Face model, registered with the Auto classes on import.

The uncalibrated model is saved in a subdirectory. Loading the saved directory without importing
this module therefore fails, instead of silently producing uncalibrated predictions.
"""

import copy
import os
from pathlib import Path
from typing import Self, cast

import transformers
from transformers.modeling_outputs import SequenceClassifierOutput

from calibrant.estimators.registry import load
from calibrant.exceptions import ExportError, InvalidParameterError, SavedFileError
from calibrant.torch.base import Scaler

__all__ = ["CalibratedModel"]

_MODEL_SUBDIRECTORY = "uncalibrated"
_TASKS = ("Sequence", "Token", "Image", "Audio")
_DOWNLOAD_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "token",
)


class CalibratedConfig(transformers.PretrainedConfig):
    """The saved config.json: the model's class name, the calibrator and the scaler's options."""

    model_type = "calibrant"


class CalibratedModel(transformers.PreTrainedModel):
    """A fitted scaler and its Hugging Face classifier, for ``pipeline`` and ``save_pretrained``.

    Parameters
    ----------
    scaler : Scaler
        A fitted scaler whose model is a sequence, token, image or audio classifier. The weights are
        shared, not copied.

    Examples
    --------
    >>> import torch
    >>> from calibrant.torch import TemperatureScaler
    >>> config = transformers.DistilBertConfig(dim=8, n_heads=1, n_layers=1, vocab_size=9)
    >>> model = transformers.DistilBertForSequenceClassification(config)
    >>> scaler = TemperatureScaler().fit(torch.tensor([[0.0, 2.0]] * 4), [1, 1, 1, 0])
    >>> scaler.set_model(model)
    >>> CalibratedModel(scaler)(input_ids=torch.tensor([[1, 2]])).logits.shape
    torch.Size([1, 2])
    """

    config_class = CalibratedConfig

    def __init__(self, scaler: Scaler) -> None:
        model = getattr(scaler, "model", None)
        if not isinstance(model, transformers.PreTrainedModel) or model.can_generate():
            raise InvalidParameterError(
                f"scaler.model is a {type(model).__name__}, but must be an unwrapped Hugging Face "
                "classifier; set one with set_model"
            )
        scaler._check_fitted()
        super().__init__(CalibratedConfig())
        self.scaler, self.config = scaler, copy.deepcopy(model.config)
        self.main_input_name = model.main_input_name
        # A pipeline uses problem_type to choose between a sigmoid and a softmax.
        uses_sigmoid = scaler.calibrator_.map_.is_multilabel or model.config.num_labels == 1
        self.config.problem_type = f"{'multi' if uses_sigmoid else 'single'}_label_classification"
        self.training = model.training

    def forward(self, *args: object, **kwargs: object) -> SequenceClassifierOutput:
        """Run the model, and calibrate its logits.

        Parameters
        ----------
        *args, **kwargs
            The arguments of the model.

        Returns
        -------
        transformers.modeling_outputs.SequenceClassifierOutput
            Only ``logits`` is set.
        """
        return SequenceClassifierOutput(logits=self.scaler(*args, **kwargs))

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: object) -> None:
        """Write a directory that `from_pretrained`, the Auto classes and ``pipeline`` can load.

        Parameters
        ----------
        save_directory : str or path
        **options
            Passed to the model's ``save_pretrained``.
        """
        scaler, directory = self.scaler, Path(save_directory)
        model = cast(transformers.PreTrainedModel, scaler.model)
        class_name = type(model).__name__
        if getattr(transformers, class_name, None) is not type(model):
            raise ExportError(
                f"scaler.model is a {class_name}, which transformers does not export, so it could "
                "not be reloaded; save the scaler's state_dict instead"
            )
        if options.get("push_to_hub"):
            raise InvalidParameterError(
                "push_to_hub=True is not supported; save to a local directory, then upload the "
                "entire directory"
            )
        if any(directory.glob("*model*.safetensors")) or any(directory.glob("pytorch_model*.bin")):
            raise ExportError(
                f"save_directory {directory} contains an uncalibrated model; use another directory"
            )
        config = CalibratedConfig(
            architectures=[type(self).__name__],
            model_class=class_name,
            calibrator=scaler.calibrator_.to_bytes().decode(),
            scaler={
                "eps": scaler.eps,
                "class_axis": scaler._resolved_class_axis,
                "scale": scaler.scale,
            },
        )
        model.save_pretrained(directory / _MODEL_SUBDIRECTORY, **options)
        config.save_pretrained(directory)

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike[str], **options: object) -> Self:
        """Load a model that `save_pretrained` wrote, in eval mode.

        Parameters
        ----------
        name_or_path : str or path
        **options
            Passed to the model's ``from_pretrained``, such as ``dtype``.

        Returns
        -------
        CalibratedModel
        """
        subdirectory = options.pop("subfolder", "")
        download_options = {name: options[name] for name in _DOWNLOAD_OPTIONS if name in options}
        config, _ = CalibratedConfig.get_config_dict(
            name_or_path, subfolder=subdirectory, **download_options
        )
        if config.get("model_type") != CalibratedConfig.model_type:
            raise SavedFileError(
                f"{name_or_path} has model_type={config.get('model_type')!r}, so it is not a "
                "calibrated model; load it with transformers"
            )
        model_class = getattr(transformers, config["model_class"], None)
        if model_class is None or transformers.PreTrainedModel not in getattr(
            model_class, "__mro__", ()
        ):
            raise SavedFileError(
                f"model_class={config['model_class']!r} is not a model of transformers "
                f"{transformers.__version__}; install the version that saved {name_or_path}"
            )
        if isinstance(options.get("config"), CalibratedConfig):  # passed by an Auto class
            del options["config"]
        model = model_class.from_pretrained(
            name_or_path, subfolder=f"{subdirectory}/{_MODEL_SUBDIRECTORY}".lstrip("/"), **options
        )
        scaler = Scaler(
            load(config["calibrator"].encode()), **config["scaler"], device=model.device
        )
        scaler.set_model(model)
        return cls(scaler).eval()


transformers.AutoConfig.register(CalibratedConfig.model_type, CalibratedConfig, exist_ok=True)
for _task in _TASKS:
    getattr(transformers, f"AutoModelFor{_task}Classification").register(
        CalibratedConfig, CalibratedModel, exist_ok=True
    )
