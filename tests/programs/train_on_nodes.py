"""The demo's training, which also says what nodes each buffer found."""

import os
import runpy
import sys
from pathlib import Path

import hybrid_ep


class Buffer(hybrid_ep.Buffer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        found = self._exchange.config
        os.write(
            1, f"rank {found.rank} found {found.nodes} nodes of {found.local_ranks}\n".encode()
        )


hybrid_ep.Buffer = Buffer
scripts = Path(__file__).parents[2] / "scripts"
sys.path.insert(0, str(scripts))
runpy.run_path(str(scripts / "demo_training.py"), run_name="__main__")
