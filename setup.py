from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

FEATURES = ["timm>=1.0.26", "transformers>=4.48"]  # an earlier timm unpickles safetensors files
PROBO = ["gpytorch>=1.13", "pyro-ppl>=1.9"]
ONNX = ["onnxscript>=0.7.1", "torch>=2.10"]  # serving/export.py says why
SERVE = ["starlette>=1.6", "uvicorn>=0.30.3", "h11>=0.14"]
BASELINES = ["pytorch-ood>=0.4"]
CHECKS = [
    "pytest",
    "pytest-xdist",
    "hypothesis",
    "ruff",
    "mypy",
    "import-linter",
    "pdoc>=16",
    "types-PyYAML",
    "types-requests",
]
TESTED_WITH = ["numpyro", "lmdb", "pandas", "playwright", "openvino"]
PEERS = ["normflows", "optuna", "botorch", "scikit-image"]


class BuildWithHook(build_py):
    """Adds the .pth file that imports `_nni_nads_hook`. setuptools has no option for one."""

    def run(self) -> None:
        super().run()
        install = self.get_finalized_command("install")
        root = Path(install.install_lib if self.editable_mode else self.build_lib)
        # Python reads these by name, so after the one that makes an editable install importable.
        (root / "nni_nads.pth").write_text("import _nni_nads_hook\n")


setup(
    name="nni-nads",
    version="0.5.0",
    description="Neural architecture distribution search and ProBO for NNI",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    license_files=["LICENSE"],
    python_requires=">=3.11,<3.14",  # NNI needs a typeguard that cannot run on 3.14
    packages=find_packages(include=["nni_nads*", "search_spaces*"]),
    py_modules=["_nni_nads_hook"],
    cmdclass={"build_py": BuildWithHook},
    package_data={"": ["py.typed", "kernel/*", "*.jinja", "script/*", "*.cjs", "*.css"]},
    install_requires=[
        "nni==3.0; platform_machine in 'x86_64 AMD64'",  # its only wheels; elsewhere, we score
        "setuptools>=68,<81",  # nnictl imports pkg_resources
        "torch>=2.8",
        "torchvision>=0.23",
        "pytorch-lightning>=2.6,<3",
        "lightning-utilities>=0.11",
        "numpy>=1.26",
        "scipy>=1.11",
        "scikit-learn>=1.6",
        "pillow>=13",  # earlier ones resize in another order than an export does
        "duckdb>=1.2",
        "tifffile>=2024.8.30",
        "imagecodecs>=2024.9.22",
        "huggingface_hub>=0.26",
        "safetensors>=0.5",
        "onnx>=1.17",
        "onnxruntime>=1.26",  # earlier ones cannot run every export
        "tensorboard>=2.18",
        "matplotlib>=3.8",
        "pydantic>=2.7,<3",
        "pyyaml>=6.0.1",
        "typer>=0.16",
        "rich>=13",
        "jinja2>=3.1",
        "filelock>=3.11",
        "watchdog>=7.1.1",
        "requests>=2.31",
        "websockets>=11",
        "psutil>=6",
        "threadpoolctl>=3.1",
    ],
    extras_require={
        "features": FEATURES,
        "probo": PROBO,
        "baselines": BASELINES,
        "onnx": ONNX,
        "serve": SERVE,
        "dev": FEATURES + PROBO + ONNX + SERVE + BASELINES + CHECKS + TESTED_WITH + PEERS,
    },
    entry_points={
        "console_scripts": ["nads = nni_nads.cli:main"],
        "nni_nads.spaces": [
            "adaptive-glow = search_spaces.glow:AdaptiveGlowSpace",
            "glow = search_spaces.glow:GlowSpace",
            "plain-glow = search_spaces.glow:PlainGlowSpace",
            "feature-map = search_spaces.features:FeatureMapSpace",
            "vector = search_spaces.features:VectorSpace",
        ],
    },
)
