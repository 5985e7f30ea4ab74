import functools
import shutil

import pytest
from hypothesis import settings
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import checkpoints
import hosts

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """name -> (folder, reference model). The folder is shared: do not change it."""

    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, checkpoints.write(name, folder)

    return write


@pytest.fixture
def copy_of(written, tmp_path):
    return lambda name: shutil.copytree(written(name)[0], tmp_path / name)


@pytest.fixture
def three_hosts():
    if not hosts.are_possible():
        pytest.skip("network namespaces need root and iproute2")
    with hosts.Hosts(3) as made:
        yield made


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """A model with one token per byte, so that most characters span several tokens."""
    folder = tmp_path_factory.mktemp("text")
    vocabulary = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    checkpoints.write("mixtral", folder, changes={"vocab_size": len(vocabulary)})
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = (
        "<s>{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    return folder
