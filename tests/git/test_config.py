"""Reading all that git's config files could set."""

from ctxboxd.git.config import user_config_files


def test_every_include_is_followed_whatever_its_condition(tmp_path):
    (tmp_path / ".gitconfig").write_text('[includeIf "gitdir:/elsewhere/"]\npath = ~/work\n[core]\nexcludesFile = a')
    (tmp_path / "work").write_text("[include]\npath = absent\npath = ./work\n[core]\nexcludesFile = b")
    env = {"GIT_CONFIG_GLOBAL": f"{tmp_path}/other"}
    names = [file.removeprefix(f"{tmp_path}/") for file in user_config_files(str(tmp_path), env)]
    assert names == [".config/git/config", ".gitconfig", "other", "work", "absent", "./work"]
    (tmp_path / "work").write_text("")
    assert user_config_files(str(tmp_path), env)[-1] == f"{tmp_path}/work"
