// Runs under qemu-aarch64, and calls whatever function the test process names.
//
// It maps the file argv[1] at the address argv[2], as the test process has, so that a pointer
// means the same in both. Then it reports where dlopen and dlsym are. Each request is a function
// and four arguments, and the answer is its result.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static void answer(long word) {
  if (write(STDOUT_FILENO, &word, sizeof word) != sizeof word) exit(1);
}

int main(int argc, char **argv) {
  int file = open(argv[1], O_RDWR);
  void *place = (void *)atol(argv[2]);
  answer((long)mmap(place, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  answer((long)dlopen);
  answer((long)dlsym);
  for (long words[5]; read(STDIN_FILENO, words, sizeof words) == sizeof words;)
    answer(((long (*)(long, long, long, long))words[0])(words[1], words[2], words[3], words[4]));
  return 0;
}
