"""What Python has on Linux and not on each other system. The names are patterns for ``fnmatch``."""

MACOS = {
    "os": """
        sched_*affinity sched_*param sched_*scheduler pipe2 eventfd* memfd_create pidfd_open
        timerfd_* *xattr getrandom [gs]etres[ug]id posix_fa* fdatasync splice unshare setns
    """,
    "select": "epoll EPOLL*",
    "signal": "SIGRTM* SIGPWR SIGPOLL SIGCLD sigwaitinfo sigtimedwait pidfd_send_signal",
    "socket": "TCP_KEEPIDLE TCP_USER_TIMEOUT TCP_CORK SO_PEERCRED SOCK_CLOEXEC SOCK_NONBLOCK",
    "time": "CLOCK_BOOTTIME CLOCK_TAI pthread_getcpuclockid",
}

_ALSO_WINDOWS = {
    "os": """
        fork* register_at_fork killpg [gs]etsid [gs]etpgid [gs]etpgrp [gs]et*[ug]id *groups wait
        wait[34] waitid W[A-Z]* nice [gs]etpriority sched_* getloadavg uname sysconf *chown chroot
        mkfifo openpty pread* pwrite* lockf posix_spawn* *statvfs O_NONBLOCK O_CLOEXEC
    """,
    "select": "poll POLL* PIPE_BUF",
    "signal": """
        SIGKILL SIGSTOP SIGCONT SIGHUP SIGQUIT SIGALRM SIGCHLD SIGPIPE SIGUSR? SIGTSTP SIGWINCH
        SIG_BLOCK SIG_UNBLOCK SIG_SETMASK pthread_* alarm pause ?etitimer sigwait siginterrupt
    """,
    "socket": "AF_UNIX send_fds recv_fds SO_REUSEPORT MSG_DONTWAIT",
    "time": "tzset clock_* CLOCK_*",
    "mmap": "MAP_* PROT_* MADV_*",
    "faulthandler": "register unregister",
}
WINDOWS = {module: f"{names} {MACOS.get(module, '')}" for module, names in _ALSO_WINDOWS.items()}
WINDOWS_MODULES = ("fcntl", "grp", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty")
