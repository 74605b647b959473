"""The last import of the ranks' fork server. In any other process, importing it does nothing."""

from pathlib import Path

from devtest._base import settings
from devtest.distributed import warming

if wishes := settings.text(warming.WISHES_KEY):
    warming.prepare_server(Path(wishes))
