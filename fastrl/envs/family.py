from fastrl.envs.names import parse_name


def env_family(name: str) -> str | None:
    if ":" in name or parse_name(name).kind != "envpool":
        return None
    from fastrl.envs.pool_setup import family_of

    return family_of(name)
