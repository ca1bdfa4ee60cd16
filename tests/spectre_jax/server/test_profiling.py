import jax
import pytest


@pytest.mark.slow
def test_profile_holds_the_steps_between_start_and_stop(real, tmp_path):
    assert real.http.post("/start_profile", json={"output_dir": str(tmp_path / "new")}).status_code == 200
    assert "already" in real.http.post("/start_profile").text
    real.generate(input_ids=[1, 2], sampling_params={"max_new_tokens": 5})
    assert str(tmp_path) in real.http.post("/stop_profile").text
    (file,) = tmp_path.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(file)).planes
    assert any("forward" in event.name for plane in planes for line in plane.lines for event in line.events)
    assert real.http.post("/stop_profile").status_code == 400


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"output_dir": "/dev/null/x"}, "output_dir"),
        ({"output_dir": "nothing://x"}, "URL"),
        ({"num_steps": 3}, "num_steps"),
    ],
)
def test_bad_request_starts_no_profile(real, body, complaint):
    response = real.http.post("/start_profile", json=body)
    assert (response.status_code, complaint in response.text) == (400, True)
    assert real.http.post("/stop_profile").status_code == 400
