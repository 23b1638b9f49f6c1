/* Every program of a background job loads this. If its stdout is the job's own, it gets a line buffer, as on a
   terminal. A pipeline or a file keeps the quicker full buffer.

   No C library is linked and no header is needed, so this loads into a program of musl or of any version of glibc. */
#define WEAK __attribute__((weak))
#define LINE_BUFFERED 1
#define PLACEHOLDER "________________________________"
extern void *stdout WEAK;
long readlink(const char *, char *, unsigned long) WEAK;
char *getenv(const char *) WEAK;
int strcmp(const char *, const char *) WEAK;
char *strcpy(char *, const char *) WEAK;
int setvbuf(void *, char *, int, unsigned long) WEAK;
int *__errno_location(void) WEAK;

__attribute__((constructor)) static void start(void) {
    static char output[sizeof PLACEHOLDER];
    if (!setvbuf || !&stdout) return;
    int error = *__errno_location();
    char *own = getenv("CTXBOX_STDOUT");
    if (own && readlink("/proc/self/fd/1", output, sizeof output - 1) > 0) {
        /* The job's first program fills the variable in. It does so in place, as bash has a setenv of its own. */
        if (!strcmp(own, PLACEHOLDER)) strcpy(own, output);
        if (!strcmp(own, output)) setvbuf(stdout, 0, LINE_BUFFERED, 0);
    }
    *__errno_location() = error;
}

/* AddressSanitizer refuses to start behind another library. This holds even where a script replaces ASAN_OPTIONS. */
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
