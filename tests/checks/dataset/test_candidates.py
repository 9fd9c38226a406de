"""What has a length, or can be iterated, and is yet not the dataset."""

import types

import pytest
from scan_kit import scan

from errdiag._checks.dataset.worker.discovery import find_dataset
from errdiag.errors import ConfigError


def chosen(source):
    module = types.ModuleType("training_script")
    exec(source, vars(module))
    return find_dataset(module, "train.py", None, {})[0]


NEVER_DATA = [
    "import optax\ntx = optax.adam(1e-3)",
    "import optax, jax.numpy as jnp\nopt_state = optax.adam(1e-3).init(jnp.ones(3))",
    "import jax\nkey = jax.random.PRNGKey(0)",
    "import jax\nkeys = jax.random.split(jax.random.key(0), 100)",
    "import jax\ntrain, test = jax.random.split(jax.random.PRNGKey(0))",
]
DOUBTFUL = [
    "import jax\ndevices = jax.devices()",
    "import numpy as np\nparams = [(np.ones((2, 2)), np.ones(2))] * 12",
    "import numpy as np\nweights = np.ones((300, 4))",
    "import torch\nmodel = torch.nn.Sequential(torch.nn.ReLU())\nweights = model.parameters()",
    "betas = (0.9, 0.99)\nmilestones = [10, 20]",
]


@pytest.mark.parametrize("source", NEVER_DATA + DOUBTFUL)
def test_the_parts_of_a_training_run_are_not_taken_for_its_data(source):
    with pytest.raises(ConfigError, match="has no dataset"):
        chosen(source)


@pytest.mark.parametrize(
    ("data", "name"),
    [
        ("train_data = [1, 2, 3]", "train_data"),
        ("pairs = [{'text': 'a', 'label': n} for n in range(9)]", "pairs"),
        ("def batches_of(): yield 1\nfeed = map(str, batches_of())", "feed"),
    ],
)
def test_the_data_is_found_among_them(data, name):
    assert chosen("\n".join([*NEVER_DATA, data])) == name


def test_a_doubtful_value_is_scanned_once_it_is_named(errdiag, tmp_path):
    (tmp_path / "data.py").write_text("sizes = [1, 2, 3]")
    refusal = errdiag("scan", "data.py")
    assert (refusal.returncode, "errdiag scan data.py:sizes" in refusal.stderr) == (2, True)
    assert errdiag.report("scan", "data.py:sizes", exit=0)["checked"] == 3


def test_functions_are_no_samples_even_under_the_name_dataset():
    with pytest.raises(ConfigError, match="2 functions, not of samples"):
        scan("dataset = (min, max)")
