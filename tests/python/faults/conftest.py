import pytest
from support import LINKS


@pytest.fixture(scope="session", params=[name for name in LINKS if name != "tcp6"])
def link(request):
    """Without IPv6, which differs from TCP only in its addresses."""
    return request.param
