// Signing in to the admin replaces the CSRF token, which would spoil the forms of a page that is
// already open. So each form takes the token from its cookie as it is sent.

document.addEventListener("submit", ({ target: form }) => {
  const token = document.cookie.match(/(?:^|; )csrftoken=(\w+)/)?.[1];
  if (token) form.elements.csrfmiddlewaretoken.value = token;
});
