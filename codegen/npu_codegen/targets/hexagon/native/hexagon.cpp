// One unit, since most of the time to build each of these goes into the standard headers.
#include "boundary.cpp"
#include "driver.cpp"
#include "mirrors.cpp"
#include "programs.cpp"
#include "provider.cpp"
#include "session.cpp"
