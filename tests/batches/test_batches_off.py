def test_files_and_batches_are_off_until_the_operator_turns_them_on(box):
    tenant = box.tenant()
    form = {"files": {"file": ("a", b"x" * 3_000_000)}, "data": {"purpose": "batch"}}
    answers = [
        box.http.post("/v1/files", headers=tenant.headers, **form),
        tenant.post("/v1/batches", {}),
        tenant.get("/v1/files"),
        tenant.get("/v1/batches"),
    ]
    assert {(a.status_code, a.json()["error"]["code"]) for a in answers} == {
        (403, "batches_disabled")
    }
    assert box.http.get("/v1/files").status_code == 401
    assert not box.home.batch_files.exists()
