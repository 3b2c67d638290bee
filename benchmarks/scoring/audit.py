"""Check that a benchmark's cases deserve their labels."""


def audit(cases, audit_case):
    sound = []
    for name, *case in cases:
        holds, note = audit_case(*case)
        sound.append(holds)
        print(f"{'ok' if holds else 'UNSOUND':8}{name}: {note}")
    print(f"audit: {sum(sound)} of {len(sound)} cases are sound")
    return bool(sound) and all(sound)
