import json
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(sys.executable).with_name("flowbridge")


class Cli:
    """The installed command, in its own folder, with settings whose channels share the site's address."""

    def __init__(self, folder, site=None):
        self.folder = folder
        self.site = site
        self._children = []
        self.configure()

    def configure(self, more=""):
        lines = ['service = "first"', "lifecycle = false"]
        lines += [f'url = "{self.site.url}"', f'address = "{self.site.address}"'] if self.site else []
        (self.folder / "site.toml").write_text("\n".join([*lines, more]))

    def start(self, *arguments):
        command = [PROGRAM, *map(str, arguments), "--config", "site.toml"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._children.append(subprocess.Popen(command, cwd=self.folder, encoding="utf-8", **pipes))
        return self._children[-1]

    def __call__(self, *arguments, code=0, input=None):
        child = self.start(*arguments)
        out, err = child.communicate(input, timeout=90)
        assert child.returncode == code, out + err
        assert "Traceback" not in err
        return out + err * bool(code)

    def json(self, *arguments, **options):
        return [json.loads(line) for line in self(*arguments, "--json", **options).splitlines()]

    def start_until(self, text, *arguments):
        child = self.start(*arguments)
        assert any(text in line for line in child.stderr), f"it ended before it said {text!r}"
        return child

    def close(self):
        for child in self._children:
            with child:
                child.kill()


@pytest.fixture
def cli_for(tmp_path):
    made = []
    yield lambda site=None: made.append(Cli(tmp_path, site)) or made[-1]
    for cli in made:
        cli.close()


@pytest.fixture
def cli(cli_for, real_site):
    return cli_for(real_site)
