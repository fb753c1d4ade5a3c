import asyncio
from unittest import mock

from actors.erasure import TenantEraser
from datastore.home import open_home


def test_a_damaged_record_stops_learning_until_an_erasure_is_asked_for_again(tmp_path):
    async def scenario(home):
        trainer = mock.Mock(start_after_erasing=mock.AsyncMock())
        eraser = TenantEraser(home, mock.AsyncMock(), trainer)
        await eraser.wait()
        assert "erasures.json is damaged" in eraser.progress
        assert not trainer.mock_calls
        assert await eraser.erase("a", 9)
        assert eraser.progress is None
        trainer.start_after_erasing.assert_awaited_once_with(["a"])

    with open_home(tmp_path, "m", "f", "sqlite") as home:
        (tmp_path / "erasures.json").write_text('{"format": 1, "tena')
        asyncio.run(scenario(home))
