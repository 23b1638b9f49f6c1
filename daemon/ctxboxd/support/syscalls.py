"""Linux's syscall numbers, on the two architectures that ctxbox supports."""

import os

THIS_MACHINE = os.uname().machine
# The AUDIT_ARCH value by which seccomp names each architecture.
AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

# Each call's number on x86_64 and on aarch64. aarch64 lacks the older calls that have an `at` variant.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    # Files
    "open": (2, None), "openat": (257, 56), "openat2": (437, 437), "creat": (85, None), "close": (3, 57),
    "fstat": (5, 80), "newfstatat": (262, 79), "truncate": (76, 45), "utimensat": (280, 88), "ioctl": (16, 29),
    "unlink": (87, None), "unlinkat": (263, 35), "rmdir": (84, None),
    "mkdir": (83, None), "mkdirat": (258, 34), "mknod": (133, None), "mknodat": (259, 33),
    "symlink": (88, None), "symlinkat": (266, 36), "link": (86, None), "linkat": (265, 37),
    "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276),
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "open_by_handle_at": (304, 265), "io_uring_setup": (425, 425),
    # Sockets
    "socket": (41, 198), "socketpair": (53, 199), "connect": (42, 203),
    # Processes
    "execve": (59, 221), "prctl": (157, 167), "pidfd_open": (434, 434), "pidfd_getfd": (438, 438),
    # Mounts and namespaces
    "mount": (165, 40), "umount2": (166, 39), "pivot_root": (155, 41), "chroot": (161, 51), "setns": (308, 268),
    "open_tree": (428, 428), "open_tree_attr": (467, 467), "move_mount": (429, 429), "mount_setattr": (442, 442),
    "fsopen": (430, 430), "fsmount": (432, 432), "fspick": (433, 433),
    # Security
    "seccomp": (317, 277), "bpf": (321, 280), "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219),
    "landlock_create_ruleset": (444, 444), "landlock_add_rule": (445, 445), "landlock_restrict_self": (446, 446),
    # System V and POSIX IPC
    "shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195),
    "semget": (64, 190), "semop": (65, 193), "semtimedop": (220, 192), "semctl": (66, 191),
    "msgget": (68, 186), "msgsnd": (69, 189), "msgrcv": (70, 188), "msgctl": (71, 187),
    "mq_open": (240, 180), "mq_unlink": (241, 181),
}  # fmt: skip


def numbers_on(machine: str) -> dict[str, int]:
    """Returns the number of each listed call that exists on that architecture."""
    column = 0 if machine == "x86_64" else 1
    return {name: number for name, row in _NUMBERS.items() if (number := row[column]) is not None}


NUMBERS = numbers_on(THIS_MACHINE)
