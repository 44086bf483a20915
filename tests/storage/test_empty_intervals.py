"""A periodically uploaded folder that no job writes to."""

import pytest

from sky_airflow.spec.errors import InputError, JobFailed
from tests.storage.arming import NEXT_RUN, arm, job


@pytest.mark.parametrize("script", ["mkdir checkpoints; touch checkpoints/w", "mkdir ckpt"])
def test_a_folder_that_never_gets_a_file_fails_the_last_job_and_keeps_the_disk(pair, s3, script):
    arm(pair, f"s3://{s3.new_bucket()}")
    job(pair, script, later_jobs=["train"])
    with pytest.raises(InputError, match="no new file has appeared at ckpt"):
        job(pair, "true")
    assert "has saved nothing new from ckpt" in pair.tear_down()["failure"]


def test_an_earlier_runs_files_do_not_pass_for_a_folder_that_has_appeared(one, s3):
    arm(one, f"s3://{s3.new_bucket()}")
    job(one, "mkdir ckpt; echo old > ckpt/w")
    arm(one, f"s3://{s3.new_bucket()}", NEXT_RUN)
    with pytest.raises(InputError, match="no new file has appeared at ckpt"):
        job(one, "echo new > elsewhere", NEXT_RUN)
    assert "has saved nothing new from ckpt" in one.tear_down()["failure"]


@pytest.mark.parametrize("change", [{"source": "cpkt"}, {"missing_ok": True}])
def test_either_advice_for_a_folder_that_never_appeared_works(one, s3, change):
    bucket, script = s3.new_bucket(), "mkdir -p cpkt; echo -n 1 > cpkt/w"
    arm(one, f"s3://{bucket}")
    with pytest.raises(InputError, match=r"correct it and clear t\. .*missing_ok"):
        job(one, script, work="train")
    one.armed.clear()
    arm(one, f"s3://{bucket}", **change)
    assert s3.objects(bucket) == ({"w": b"1"} if "source" in change else {})
    job(one, script, work="train")
    assert one.tear_down()["removed"] == 1


def test_a_placeholder_is_no_checkpoint(one, s3):
    one.set_up("mkdir ckpt; touch ckpt/.gitkeep; sleep 0.1")
    arm(one, f"s3://{s3.new_bucket()}")
    with pytest.raises(InputError, match="no new file has appeared at ckpt"):
        job(one, "mkdir cpkt; touch cpkt/w")
    assert one.tear_down()["kept"] == 1
    one.provision()
    job(one, "touch ckpt/w; rm ckpt/w")


def test_a_failed_jobs_log_says_that_its_folder_never_appeared(one, s3, printed):
    arm(one, f"s3://{s3.new_bucket()}")
    with pytest.raises(JobFailed):
        job(one, "mkdir cpkt; touch cpkt/w; false")
    assert any("No new file has appeared at ckpt" in line for line in printed)


def test_an_optional_folder_may_stay_away(one, s3):
    arm(one, f"s3://{s3.new_bucket()}", missing_ok=True)
    job(one, "true")
    assert one.tear_down()["removed"] == 1
