from contextlib import ExitStack

import pytest

from conf.keys import Keyring, Tenant
from conf.schema import ApiConfig
from serving.api.admission import Admission
from serving.api.errors import ApiError


def test_a_full_queue_still_admits_another_tenant_up_to_its_share():
    admission, first, second = Admission(8), Tenant("a"), Tenant("b")
    with ExitStack() as held:
        held.enter_context(admission.admit(first, 8))
        held.enter_context(admission.admit(second, 4))
        for tenant in (first, second):
            with pytest.raises(ApiError, match="limit of 8 open"):
                held.enter_context(admission.admit(tenant, 1))
    with admission.admit(second, 8):
        pass


def test_a_key_carries_limits_on_its_open_requests_and_its_rate(tmp_path):
    (tmp_path / "keys").write_text("tenants: {a: {keys: k, max_open: 2, requests_per_minute: 3}}")
    tenant, now = Keyring(ApiConfig(keys_file=str(tmp_path / "keys"))).owner("k"), [0]
    admission = Admission(8, clock=lambda: now[0])

    def request():
        with admission.admit(tenant, 1), admission.admit(tenant, 1, already_held=1):
            pass

    with admission.admit(tenant, 2), pytest.raises(ApiError, match="limit of 2 open"):
        request()
    request()
    request()
    with pytest.raises(ApiError, match="3 requests a minute") as refusal:
        request()
    assert refusal.value.response().headers["retry-after"] == "20"
    now[0] = 20
    request()
